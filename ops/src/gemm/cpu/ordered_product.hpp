#pragma once

#include <cstdint>

namespace weft::detail {

/// A matrix of f32 in host memory.
struct HostMatrix {
    const float* data;
    std::int64_t row_stride;
    std::int64_t column_stride;
};

/// product [m, n], which is contiguous, = a [m, k] b [k, n]. Every element is one chain of additions in the
/// order of k. OpenBLAS picks its kernels, and so its order, by the shape and the number of threads.
void ordered_product(const HostMatrix& a, const HostMatrix& b, float* product, std::int64_t m, std::int64_t n,
                     std::int64_t k);

}  // namespace weft::detail

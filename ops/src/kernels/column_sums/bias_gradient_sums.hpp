#pragma once

// The gradients of vectors that a GPU's kernels compute on the side.

#include <cstdint>

#include <weft/gemm.hpp>

#include "matrix_ref.hpp"

namespace weft::detail {

/// Where a gradient kernel's warps leave their column sums: f32 [rows, n rounded up to 8], or null if not
/// wanted.
struct PartialBiasGradients {
    MatrixRef z;
    MatrixRef gate;
};

/// Sums each column of the f32 partial sums that a kernel has left, in an order that follows from their
/// shape. A few hundred rows take one launch.
void add_up_partials(const TensorView& partials, const TensorView& sums, Stream& stream);

/// Owns the partial sums of one gradient launch, and adds them up after it.
class BiasGradientSums {
public:
    BiasGradientSums(const ActivationGradientEpilogue& epilogue, std::int64_t partial_rows, Stream& stream);

    PartialBiasGradients partials() const { return {MatrixRef(z_), MatrixRef(gate_)}; }
    void finish(Stream& stream) const;

private:
    const ActivationGradientEpilogue& epilogue_;
    Tensor z_;
    Tensor gate_;
};

}  // namespace weft::detail

#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include <weft/gemm.hpp>

#include "gemm/operand.hpp"

namespace weft::detail {

/// The scales of FP8 operands. Only cuBLASLt has more than the first, in the layouts that LtScales makes.
enum class ScaleMode : std::uint8_t {
    scalars,  ///< One for a, and one for b.
    vectors,  ///< One for each row of a, and for each column of b.
    blocks,   ///< One for each 1 x 128 block of a, and for each 128 x 128 block of b.
};

/// The arguments of one call of the BLAS: d = a b + addend + bias. No size is 0, a and b have a BlasLayout,
/// and d and the addend are row-major. The addend and the bias are optional and have the type of d; the
/// addend may be d. Scales are aligned to 16 bytes.
struct BlasCall {
    Operand a{};
    Operand b{};
    TensorView d{};
    TensorView addend{};
    TensorView bias{};
    GemmPolicy policy{};
    bool tunes = false;  ///< As GemmProblem::tunes_blas.
    ScaleMode scale_mode = ScaleMode::scalars;
};

/// How BLAS sees a matrix: one axis is dense, and the other steps by at least that axis's size.
struct BlasLayout {
    bool row_major;
    std::int64_t leading;
};

/// Prefers row-major where both fit; nothing if BLAS cannot take the matrix as it is.
inline std::optional<BlasLayout> blas_layout(const TensorView& matrix) {
    for (const int dense : {1, 0}) {
        const std::int64_t length = std::max<std::int64_t>(matrix.size(dense), 1);
        const std::int64_t leading = matrix.size(1 - dense) <= 1 ? length : matrix.stride(1 - dense);
        // Both OpenBLAS and some cuBLASLt kernels hold the leading dimension in 32 bits.
        const bool reachable = leading == length || leading * size_of(matrix.dtype()) <= INT32_MAX;
        if ((length == 1 || matrix.stride(dense) == 1) && leading >= length && reachable) {
            return BlasLayout{.row_major = dense == 1, .leading = leading};
        }
    }
    return std::nullopt;
}

inline bool is_row_major(const TensorView& matrix) {
    const std::optional<BlasLayout> layout = blas_layout(matrix);
    return layout && layout->row_major;
}

}  // namespace weft::detail

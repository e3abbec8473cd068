#pragma once

// The norm of a sum of rows, as ops' kernels and the small all-reduce both compute it.

#include <cmath>
#include <cstdint>
#include <span>

#include "matrix_ref.hpp"

namespace weft::detail {

/// The unit in which warps share out a row.
constexpr int chunk_columns = 256;

/// normed = (x - mean) / sqrt(mean((x - mean)^2) + epsilon) * factor + bias, along each row of x.
struct NormRef {
    WEFT_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(weight); }
    /// What multiplies a column, from its stored weight.
    WEFT_HOST_DEVICE float factor(float stored) const { return stored + weight_offset; }

    MatrixRef weight;
    MatrixRef bias;  ///< Optional.
    MatrixRef normed;
    float epsilon = 0;
    bool centers = false;         ///< Otherwise `mean` stands for 0.
    float weight_offset = -0.0F;  ///< Minus zero leaves every value as it is.
};

/// x = some terms in order, then the bias, then the residual, in fp32 and rounded once; and its norm. The
/// biases and the weight may be f32, and all else has the type of the norm's output. Where x is f32, so may
/// the terms and the residual be. An output may be the same view as any matrix.
struct NormedSum {
    /// The type of x. Without a total, it is that of the one term.
    DType sum_type(const MatrixRef& first_term) const { return (total ? total : first_term).dtype; }

    MatrixRef bias{};      ///< Optional.
    MatrixRef residual{};  ///< Optional.
    MatrixRef total{};     ///< Optional. Gets x.
    NormRef norm;
    std::int64_t rows = 0;
    std::int64_t columns = 0;
};

/// What norms one row.
struct RowStatistics {
    WEFT_HOST_DEVICE void set_scale(float mean_square, float epsilon) {
#ifdef __CUDA_ARCH__
        scale = rsqrtf(mean_square + epsilon);  // Within 2 units in the last place.
#else
        scale = 1 / sqrtf(mean_square + epsilon);
#endif
    }

    WEFT_HOST_DEVICE float standardized(float x) const { return (x - mean) * scale; }
    WEFT_HOST_DEVICE float normed(float x, float weight, float bias) const {
        return fmaf(standardized(x), weight, bias);
    }

    float mean = 0;
    float scale = 0;
};

/// The gradient through the norm of one row, for g = d_normed * factor.
struct RowGradient {
    WEFT_HOST_DEVICE float at(float standardized, float g) const {
        return fmaf(-standardized, projection, g - mean) * scale;
    }

    float mean = 0;        ///< Of g, if the norm centers.
    float projection = 0;  ///< The mean of g times the standardized x.
    float scale = 0;       ///< As in RowStatistics.
};

// On the CPU, at once and on the calling thread.

RowStatistics host_row_statistics(std::span<const float> row, const NormRef& norm);
void host_normed_sum(std::span<const MatrixRef> terms, const NormedSum& job);

}  // namespace weft::detail

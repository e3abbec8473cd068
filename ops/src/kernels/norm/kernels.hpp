#pragma once

#include <array>

#include <weft/stream.hpp>

#include "kernels/support/per_device.hpp"
#include "row_norm.hpp"

namespace weft::detail {

struct InputQuantization;

/// The terms of a NormedSum: at least one.
struct NormTerms {
    static constexpr int most = 16;

    WEFT_HOST_DEVICE const MatrixRef& operator[](int index) const { return matrices[index]; }

    std::array<MatrixRef, most> matrices;
    int count = 0;
};

/// d_sum = d_x = the gradient through the norm of x, plus the residual gradient. d_normed and d_x have the
/// working type, and the other three that of x, which may be f32. An output may be the same view as either
/// of the other gradients.
struct NormBackward {
    MatrixRef x;
    MatrixRef d_normed;
    MatrixRef residual_gradient;  ///< Optional.
    MatrixRef d_sum;              ///< Optional.
    MatrixRef d_x;                ///< Optional.
    NormRef norm;                 ///< Without its bias and its output.
    std::int64_t rows = 0;
    std::int64_t columns = 0;
};

/// What norms need of a back end. Matrices have elements. The order of each sum depends on the shape and the
/// type alone.
class NormKernels : public PerDevice<NormKernels> {
public:
    static std::shared_ptr<NormKernels> for_cpu();
    static std::shared_ptr<NormKernels> for_cuda(const Device& device);

    virtual void forward(const NormTerms& terms, const NormedSum& job, Stream& stream) const = 0;
    /// The same, and the quantisation of its output. Returns false, having queued nothing, if that takes two
    /// kernels.
    virtual bool forward_and_quantize(const NormTerms& /*terms*/, const NormedSum& /*job*/,
                                      const InputQuantization& /*quantized*/, Stream& /*stream*/) const {
        return false;
    }
    /// `gradients` is contiguous f32 [0, 1 or 2, columns], and gets that of the weight, then that of the
    /// bias.
    virtual void backward(const NormBackward& job, const TensorView& gradients, Stream& stream) const = 0;
};

}  // namespace weft::detail

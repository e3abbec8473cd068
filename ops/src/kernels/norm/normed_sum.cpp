#include "kernels/norm/normed_sum.hpp"

#include <vector>

#include "kernels/norm/kernels.hpp"
#include "kernels/quantize/block_scale_kernels.hpp"
#include "sum.hpp"

namespace weft::detail {

NormRef RowNorm::ref() const {
    return {MatrixRef(weight), MatrixRef(bias), MatrixRef(normed),
            epsilon,           centers,         zero_centered ? 1.0F : -0.0F};
}

void sum_with_addends(std::span<const TensorView> terms, const LinearEpilogue& addends, const TensorView& y,
                      const RowNorm& norm, Stream& stream) {
    if (!norm || terms.size() > NormTerms::most) {
        std::vector<TensorView> all(terms.begin(), terms.end());
        all.push_back(addends.bias.broadcast_to(y.shape()));
        all.push_back(addends.residual);
        sum_in_order(all, y, stream);
        apply_norm(y, norm, stream);
    } else if (norm.normed.element_count() > 0) {
        NormTerms matrices;
        for (const TensorView& term : terms) {
            matrices.matrices[matrices.count++] = MatrixRef(term);
        }
        const NormedSum job{.bias = MatrixRef(addends.bias),
                            .residual = MatrixRef(addends.residual),
                            .total = MatrixRef(y),
                            .norm = norm.ref(),
                            .rows = norm.normed.size(0),
                            .columns = norm.normed.size(1)};
        const NormKernels& kernels = NormKernels::of(stream.device());
        if (norm.quantized == nullptr ||
            !kernels.forward_and_quantize(matrices, job, *norm.quantized, stream)) {
            kernels.forward(matrices, job, stream);
            quantize_normed(norm, stream);
        }
    }
}

void quantize_normed(const RowNorm& norm, Stream& stream) {
    if (norm.quantized != nullptr) {
        BlockScaleKernels::of(stream.device()).quantize_input(*norm.quantized, stream);
    }
}

void apply_norm(const TensorView& y, const RowNorm& norm, Stream& stream) {
    if (norm) {
        sum_with_addends({&y, 1}, {}, {}, norm, stream);
    }
}

}  // namespace weft::detail

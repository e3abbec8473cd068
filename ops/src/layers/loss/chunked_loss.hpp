#pragma once

// The output layer and its loss, a chunk of tokens at a time. A chunk has whole rows of logits, so its
// gradient follows at once from its loss, and no logit is computed twice.

#include <optional>
#include <vector>

#include <weft/linear_cross_entropy.hpp>

#include "kernels/vocabulary/arithmetic.hpp"
#include "layers/common/parameter_gradients.hpp"
#include "layers/common/weights.hpp"

namespace weft::detail {

/// A call's validated tensors, all with one axis of all tokens.
struct LossTensors {
    LinearTensors head{};  ///< With only the gradients that are wanted.
    TensorView x{};
    TensorView targets{};
    TensorView d_losses{};  ///< A column. Absent if no gradient is wanted.
    TensorView losses{};    ///< A column.
    TensorView dx{};        ///< This rank's partial sum, if it is wanted.
};

/// A parameter's gradient while the chunks add to it: itself, or an f32 copy, so that it is rounded once.
class RunningGradient {
public:
    RunningGradient(const TensorView& gradient, bool has_several_chunks, Stream& stream);

    const TensorView& sum() const { return sum_; }
    void load(Stream& stream) const;
    /// Lets store() add the last term, a b, while it rounds the sum, if one kernel can do both. Returns
    /// whether it will.
    bool take_last_term(const TensorView& a, const TensorView& b, const GemmPolicy& policy, Stream& stream);
    void store(Stream& stream);

private:
    TensorView gradient_;
    Tensor storage_;
    TensorView sum_;
    std::optional<PreparedGemm> last_term_;
};

class ChunkedLoss {
public:
    /// Allocates, and prepares all GEMMs. It touches none of the tensors, and communicates nothing.
    ChunkedLoss(const Group& group, const Partition& vocabulary, const LossTensors& tensors, Stream& stream,
                const LinearCrossEntropyOptions& options);

    /// The work that does not need x.
    void start(Stream& stream) const;
    /// Completes the losses and dx, with one or two small collectives for each chunk.
    void run(Stream& stream);
    /// Completes the parameters' gradients. It communicates nothing, so the reduction of dx can run beside
    /// it.
    void finish(Stream& stream);

private:
    /// Tokens whose logits exist at once: a whole chunk, unless the logits are wider than their gradient.
    struct Part {
        Range tokens;
        TensorView logits;
        TensorView d_logits;
        std::vector<PreparedGemm> gemms{};
    };

    /// Tokens whose logits' gradient exists at once.
    struct Chunk {
        std::vector<Part> parts{};
        std::optional<PreparedGemm> dx{};
        std::optional<ParameterGradients> parameters{};
    };

    Chunk prepare_chunk(Range tokens, Stream& stream);
    Part prepare_part(Range tokens, const TensorView& d_logits, Stream& stream) const;
    void run_loss(const Part& part, Stream& stream) const;

    const Group& group_;
    LossTensors tensors_;
    const LinearCrossEntropyOptions& options_;
    TokenIds targets_;
    DType logit_type_;
    std::int64_t chunk_tokens_;
    std::int64_t part_tokens_;
    WorkingWeights weights_;
    RunningGradient weight_gradient_;
    RunningGradient bias_gradient_;
    Tensor logits_;
    Tensor d_logits_;  // Absent where the gradient overwrites the logits.
    Tensor summaries_;
    Tensor softmaxes_;
    Tensor chunk_fault_;
    std::vector<Chunk> chunks_;
};

}  // namespace weft::detail

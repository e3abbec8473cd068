#pragma once

// A language model's output layer and its loss, forward and backward, in one call that never holds all the
// logits. <weft/vocabulary.hpp> has the rules for vocabularies and targets, and <weft/layer.hpp> those for
// all calls.

#include <cstdint>
#include <optional>

#include <weft/linear.hpp>
#include <weft/vocabulary.hpp>

namespace weft {

/// Options of linear_cross_entropy().
struct LinearCrossEntropyOptions {
    CrossEntropyOptions loss{};  ///< Ignored targets, and label smoothing.
    bool accumulate = false;  ///< Adds to the parameters' gradients instead of overwriting them. Not to dx.
    /// The most memory that a rank spends on logits and their gradient. A chunk has at least one token.
    std::int64_t max_logit_bytes = std::int64_t{512} << 20;
    /// Keeps a 16-bit head's logits in f32. Their gradient stays 16-bit, so a chunk has half the tokens.
    bool f32_logits = false;
    bool sequence_parallel = true;                 ///< As in ForwardOptions.
    std::optional<Partition> token_partition{};    ///< As in ForwardOptions.
    Overlap overlap = Overlap::automatic;          ///< For the gather of x and the reduction of dx.
    PartialSums partial_sums = PartialSums::same;  ///< For the reduction of dx.
    GemmPolicy policy{};                           ///< Reaches every GEMM.
};

/// Writes each token's cross-entropy of head(x) to `losses`, and its gradients to dx and to the head's
/// parameters. The head has one weight, whose output features are the vocabulary.
///
/// x and dx are [own tokens, features]. `targets` and `losses` are [all tokens], and `d_losses` broadcasts to
/// them, as for cross_entropy_forward() and cross_entropy_backward(). An absent dx is not wanted. Without
/// `d_losses` no gradient is computed, and dx must be absent.
///
/// It works through the tokens in chunks. The parameters' gradients are summed over them in fp32, so a 16-bit
/// gradient needs an f32 copy for the length of the call.
void linear_cross_entropy(ColumnParallelLinear& head, const TensorView& x, const TensorView& targets,
                          const TensorView& d_losses, const TensorView& losses, const TensorView& dx,
                          Stream& stream, const LinearCrossEntropyOptions& options = {});

/// The same on the caller's own tensors. The weight is [this rank's ids, features]. Absent gradients are not
/// wanted.
void linear_cross_entropy(const Group& group, const Partition& vocabulary, const LinearTensors& head,
                          const TensorView& x, const TensorView& targets, const TensorView& d_losses,
                          const TensorView& losses, const TensorView& dx, Stream& stream,
                          const LinearCrossEntropyOptions& options = {});

}  // namespace weft

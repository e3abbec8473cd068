#pragma once

// The two ends of a language model, split by vocabulary. Nothing here gathers a table or the logits, and the
// same call gives the same bits. <weft/layer.hpp> has the rules for all calls.
//
// `vocabulary` gives each rank's token ids, and is the same on all ranks. Any part of it may be empty.
// Ids and targets are i32 or i64, one for each of all tokens, equal on all ranks, and with axes that fold
// into one. One outside the vocabulary is never used as an index: its token's results are NaN, and the device
// fails with an Error that names it, at the next Stream::synchronize or Device::status. A BadIdMonitor
// prevents that failure.

#include <cstdint>
#include <optional>

#include <weft/layer.hpp>

namespace weft {

/// Options of a ParallelEmbedding.
struct EmbeddingOptions {
    std::int64_t vocabulary_size = 0;  ///< The ids on all ranks together.
    std::int64_t features = 0;         ///< The width of a row.
    DType dtype = DType::f32;          ///< The working type.
    /// Each rank holds a whole multiple of this many ids, except that the last one with any takes the
    /// remainder.
    std::int64_t multiple_of = 1;
    ParameterOptions parameters{};  ///< How the table is stored and initialised.
};

/// A table with a row for each id. Its one parameter, "weight", has the shard of a ColumnParallelLinear from
/// `features` to `vocabulary_size` with the same `multiple_of` and layout: bind one to the other to tie them.
class ParallelEmbedding : public Layer {
public:
    /// Allocates and initialises this rank's rows.
    ParallelEmbedding(const Group& group, const EmbeddingOptions& options);

    /// What it was made with.
    const EmbeddingOptions& options() const { return options_; }
    /// Each rank's ids.
    const Partition& vocabulary() const { return vocabulary_; }

    /// `ids` is [all tokens], with one or more axes, and y is [own tokens, features]. It takes a fused norm,
    /// but no residual. The Saved borrows the ids.
    Saved forward(const TensorView& ids, const TensorView& y, Stream& stream,
                  const ForwardOptions& options = {});
    /// dy is shaped like y. The rows of each id are summed in fp32. BackwardOptions::x replaces the ids.
    void backward(Saved&& saved, const TensorView& dy, Stream& stream, const BackwardOptions& options = {});

private:
    EmbeddingOptions options_;
    Partition vocabulary_;
};

/// The same on the caller's own tensors. `weight` and its gradient are [this rank's ids, features], in f32 or
/// the working type, which is that of y. An absent gradient is not wanted.
Saved embedding_forward(const Group& group, const Partition& vocabulary, const TensorView& ids,
                        const TensorView& weight, const TensorView& y, Stream& stream,
                        const ForwardOptions& options = {});
/// As ParallelEmbedding::backward, for a Saved from embedding_forward().
void embedding_backward(Saved&& saved, const Partition& vocabulary, const TensorView& dy,
                        const TensorView& weight_gradient, Stream& stream,
                        const BackwardOptions& options = {});

/// Options of cross_entropy_forward().
struct CrossEntropyOptions {
    std::int64_t ignore_index = -100;  ///< A token with this target has a loss and a gradient of 0.
    float label_smoothing = 0;         ///< The share of the target that is spread over the whole vocabulary.
    /// Gives a loss the same bits under any split of the vocabulary. Without smoothing, it is then exactly
    /// minus what log_probabilities() gives. linear_cross_entropy() takes this and GemmPolicy::invariant as
    /// one.
    bool invariant = false;
};

/// Each token's loss, computed in fp32 and with the same bits on all ranks. `logits` is [all tokens, this
/// rank's ids] in a compute type, and minus infinity rules an id out. `losses` is f32, and shaped like
/// `targets`. The Saved borrows the logits and the targets.
Saved cross_entropy_forward(const Group& group, const Partition& vocabulary, const TensorView& logits,
                            const TensorView& targets, const TensorView& losses, Stream& stream,
                            const CrossEntropyOptions& options = {});
/// `d_losses` is f32 and broadcasts to the losses: for their mean, it is one value of 1 / tokens. `d_logits`
/// is shaped and typed like the logits, and may be the same view. For f32 logits it may also be 16-bit, as
/// the head that gave them needs. Communicates nothing.
void cross_entropy_backward(Saved&& saved, const TensorView& d_losses, const TensorView& d_logits,
                            Stream& stream);

/// Writes to `ids`, on all ranks, the id of each token's largest logit: the lowest of equal ones. NaN counts
/// as larger than any number. `logits` is as above.
void argmax(const Group& group, const Partition& vocabulary, const TensorView& logits, const TensorView& ids,
            Stream& stream);

/// An id, or a target, outside the vocabulary.
struct BadId {
    std::int64_t token = 0;  ///< Its place among the call's ids, in row-major order.
    std::int64_t id = 0;     ///< The value that was given.
    bool is_target = false;  ///< Whether cross-entropy met it, rather than an embedding.
};

/// While one lives, a bad id does not fail the device: it is kept for take(). That holds for all calls and
/// graph replays on the device. The token's results are still NaN, and all others are as usual. Make one on
/// every rank. A report that has not been taken when the last monitor goes fails the device after all.
class BadIdMonitor {
public:
    /// Starts to watch `device`.
    explicit BadIdMonitor(Device device);
    BadIdMonitor(const BadIdMonitor&) = delete;
    BadIdMonitor& operator=(const BadIdMonitor&) = delete;
    ~BadIdMonitor();

    /// The first bad id since the last take(). It waits for nothing, so synchronize the stream first: all
    /// ranks then get the same answer.
    std::optional<BadId> take();

private:
    Device device_;
};

}  // namespace weft

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <weft/vocabulary.hpp>

#include "block.hpp"

namespace llama {

/// What forward leaves for backward: Weft's saved states, and the activations that they borrow.
struct Activations {
    /// [own tokens, width]: what the output head reads.
    const weft::TensorView& result() const { return blocks.back().after_mlp.normed; }

    weft::Saved embedding{};
    HiddenState embedded{};
    std::vector<BlockActivations> blocks{};
};

/// A Llama, split over a group. Its parameters are in the caller's memory. Only the projections of a
/// quantised model own theirs.
class Model {
public:
    /// For sequences of up to `capacity` tokens. Throws weft::FileError unless the checkpoint has the model's
    /// tensors, and no others.
    Model(const weft::Group& group, const Config& config, weft::DType dtype, std::int64_t capacity,
          weft::Stream& stream);
    Model(const Model&) = delete;
    Model& operator=(const Model&) = delete;

    const FlatLayout& layout() const { return layout_; }
    /// Each rank's part of the logits.
    const weft::Partition& vocabulary() const { return vocabulary_; }

    /// Both are in the layout(). `gradients` is absent for inference.
    void bind(const weft::TensorView& values, const weft::TensorView& gradients = {});
    /// Collective over `world`. Binds `values`, and fills them from the checkpoint. It is in loading.cpp.
    void load(const weft::Group& world, const Config& config, const weft::TensorView& values,
              weft::Stream& stream);

    /// As Batch::cache.
    weft::Tensor make_cache(std::int64_t sequences, weft::Stream& stream) const;

    Activations forward(const Batch& batch, weft::Stream& stream);
    /// For inference: `rows` are of Activations::result(), and `logits` is [rows, this rank's ids].
    void logits(const weft::TensorView& rows, const weft::TensorView& logits, weft::Stream& stream);
    /// Writes each token's loss, and the gradient of their sum times `d_loss`. It may `accumulate` that.
    void backward(Activations& saved, const weft::TensorView& targets, const weft::TensorView& d_loss,
                  const weft::TensorView& losses, bool accumulate, weft::Stream& stream);

private:
    std::vector<StoredParameter> stored_parameters(const Config& config);  // In loading.cpp.
    void backward_embedding(weft::Saved saved, const weft::TensorView& d_sum, bool accumulate,
                            weft::Stream& stream);

    weft::DType dtype_;
    bool is_tied_;
    std::optional<std::int64_t> padding_id_;
    weft::Tensor rotary_table_;
    weft::ParallelEmbedding embedding_;
    weft::Norm first_norm_;
    std::vector<Block> blocks_;
    weft::ColumnParallelLinear head_;
    weft::Partition vocabulary_;
    FlatLayout layout_;
};

}  // namespace llama

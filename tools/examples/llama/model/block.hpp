#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <weft/linear.hpp>
#include <weft/mlp.hpp>
#include <weft/moe.hpp>
#include <weft/norm.hpp>
#include <weft/quantized_input.hpp>

#include "../attention/attention.hpp"
#include "../files/config.hpp"
#include "flat_layout.hpp"

namespace llama {

/// The tokens of one forward, which is one of these:
///   training          No cache. It saves for backward, under sequence parallelism.
///   a prompt          A cache, which it fills from position 0.
///   a decoding step   A cache and `positions`, with a `length` of 1.
struct Batch {
    weft::TensorView ids{};  ///< Sequences of `length`, one after another.
    std::int64_t length = 0;
    /// [layers, keys and values, sequences, capacity, KV heads, head size]. The tokens are added to it.
    weft::TensorView cache{};
    weft::TensorView positions{};  ///< As for attend_next().
};

/// The residual stream, and its norm: what the next layer reads. Both are [own tokens, width]. A rank owns
/// its share of the tokens in training, and otherwise all.
struct HiddenState {
    static HiddenState like(const weft::TensorView& other, weft::Stream& stream);

    /// For ForwardOptions::norm, so that a layer also writes `normed`. `reader` is the layer that takes that
    /// next, or null. If it multiplies in FP8, the norm writes its input to `fp8` too.
    template <class Reader>
    weft::FusedNorm normed_for(const Reader* reader, weft::Norm& norm, weft::Stream& stream) {
        if (reader == nullptr) {
            return norm.into(normed);
        }
        fp8 = std::make_unique<weft::QuantizedInput>(*reader, normed, stream);
        return norm.into(normed, *fp8);
    }

    weft::Tensor sum{};
    weft::Tensor normed{};
    std::unique_ptr<weft::QuantizedInput> fp8{};
};

/// Queries, keys and values, or their gradients.
struct Projections {
    weft::Tensor memory{};
    std::vector<weft::TensorView> matrices{};  ///< Each [tokens, features].
};

/// What a block's forward leaves for its backward. Each Saved borrows some of the tensors below.
struct BlockActivations {
    weft::Saved qkv{};
    std::vector<weft::Saved> head_norms{};
    weft::Saved output{};
    weft::Saved mlp{};
    Projections projected{};
    std::vector<weft::Tensor> normed_heads{};
    Qkv attended{};            ///< Views of those two.
    weft::Tensor attention{};  ///< What attend() returned.
    weft::Tensor context{};    ///< [tokens, this rank's query features]: attention's result.
    HiddenState after_attention{};
    HiddenState after_mlp{};
};

/// Shards of whole multiples of 8 features keep rows aligned, where the size allows it.
std::int64_t shard_multiple(std::int64_t features);

/// A norm whose weight is yet to be bound.
weft::Norm make_norm(const weft::Group& group, const Config& config, std::int64_t features,
                     weft::DType dtype);

/// One layer of the transformer. Each norm runs inside the reduction before it, so a block starts with a
/// normed input, and ends with the first norm of the next:
///
///     normed -> qkv_ -> attention -> output_ -> + -> mlp_norm_ -> mlp_ -> + -> next_norm_ -> normed
///     sum --------------------------------------+-------------------------+-----------------> sum
///
/// A rank holds some of the heads, and some of the MLP's hidden features or experts. Attention runs on all
/// tokens, and communicates nothing.
class Block {
public:
    Block(const weft::Group& group, const Config& config, int index, weft::DType dtype,
          const weft::TensorView& rotary_table);

    const weft::ColumnParallelLinear& qkv() const { return qkv_; }
    std::int64_t key_heads() const { return qkv_.features(1).size() / head_size_; }
    std::int64_t head_size() const { return head_size_; }

    // These two are in loading.cpp.

    /// Adds the parameters that live in the caller's memory. The block must not move after that.
    void list_parameters(const Config& config, std::vector<StoredParameter>& stored);
    /// Loads what the checkpoint may not hold as plain tensors of those names: quantised weights, and
    /// experts.
    void load_others(const Config& config, weft::Stream& stream) const;

    /// `next` is the block that reads the result, or null.
    BlockActivations forward(const Batch& batch, const HiddenState& input, const Block* next,
                             weft::Stream& stream, weft::ForwardOptions options);
    /// Turns `d` from the gradient of the output into that of the input. The last block's sum has none.
    void backward(BlockActivations& saved, const HiddenState& d, bool is_last, bool accumulate,
                  weft::Stream& stream);

private:
    Projections make_projections(std::int64_t tokens, weft::Stream& stream) const;
    weft::TensorView in_heads(const weft::TensorView& matrix, std::int64_t length) const;
    weft::TensorView head_rows(const weft::TensorView& matrix) const;
    void attend_to(const Batch& batch, BlockActivations& saved, weft::Stream& stream);

    int index_;
    std::int64_t head_size_;
    AttentionOptions attention_;
    weft::ColumnParallelLinear qkv_;      // Its weights 0, 1 and 2 are Q, K and V.
    std::vector<weft::Norm> head_norms_;  // Of the queries and of the keys, or none.
    weft::RowParallelLinear output_;
    weft::Norm mlp_norm_;
    std::variant<weft::ParallelMlp, weft::ParallelMoe> mlp_;
    weft::Norm next_norm_;
};

}  // namespace llama

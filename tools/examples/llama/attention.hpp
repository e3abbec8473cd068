#pragma once

// Causal attention with a rotary embedding, on the heads that one rank holds. It is written to be read: it
// works in fp32 and stores every attention weight. An engine would call a fused kernel here.

#include <cstdint>

#include <weft/stream.hpp>
#include <weft/tensor.hpp>

namespace llama {

/// This rank's heads. A token's row of `qkv` holds its queries, then its keys, then its values.
struct Heads {
    std::int64_t queries = 0;  ///< A multiple of `keys`. May be 0.
    std::int64_t keys = 0;
    std::int64_t size = 0;
    weft::TensorView frequencies{};  ///< f32 [size / 2]

    std::int64_t query_features() const { return queries * size; }
    std::int64_t key_features() const { return keys * size; }
    std::int64_t qkv_features() const { return query_features() + 2 * key_features(); }
};

/// The keys and values of one sequence's earlier tokens.
struct KvCache {
    weft::TensorView rows{};  ///< f32 [capacity, 2 * key_features]
    /// One i64: how many rows are filled. It is on the device, so that one graph serves every position.
    weft::TensorView filled{};
};

/// What backward needs.
struct AttentionTrace {
    weft::Tensor qkv{};      ///< f32, and rotated.
    weft::Tensor weights{};  ///< f32 [tokens, queries, keys in reach]
};

/// The tokens are sequences of `length`, one after another. With a cache, they are one sequence that
/// continues it, and are added to it. `context` is [tokens, query_features].
AttentionTrace attend(const Heads& heads, std::int64_t length, const weft::TensorView& qkv,
                      const KvCache& cache, const weft::TensorView& context, weft::Stream& stream);

/// For an attend() without a cache.
void attend_backward(const Heads& heads, const AttentionTrace& trace, const weft::TensorView& d_context,
                     const weft::TensorView& d_qkv, weft::Stream& stream);

}  // namespace llama

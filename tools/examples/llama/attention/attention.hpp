#pragma once

// Causal attention with a rotary embedding, on the heads that one rank holds.
//
// Its tensors are [sequences, positions, heads, head size], and each position's heads are contiguous. The
// query heads are a multiple of the key heads, and there may be none.

#include <cstdint>
#include <vector>

#include <weft/stream.hpp>
#include <weft/tensor.hpp>

namespace llama {

struct Qkv {
    weft::TensorView queries{};
    weft::TensorView keys{};
    weft::TensorView values{};
};

/// The rotated keys and the values of earlier tokens, in the cache_type(), with room for the positions to
/// come.
struct KvCache {
    weft::TensorView keys{};
    weft::TensorView values{};
};

struct AttentionOptions {
    weft::TensorView rotary_table{};  ///< From make_rotary_table().
    std::int64_t window = 0;  ///< How many positions a query sees, with its own. At least 1, below 2^31.
};

/// f32 [positions, frequencies, 2]: `scale` times the cosine and the sine of each rotary angle.
weft::Tensor make_rotary_table(const std::vector<float>& frequencies, float scale, std::int64_t positions,
                               weft::Stream& stream);

/// bf16 where attention runs on tensor cores, and otherwise f32.
weft::DType cache_type(const weft::Device& device, weft::DType dtype, std::int64_t head_size);

/// For whole sequences. Rotates the queries and the keys in place, and writes `context`, which is shaped like
/// the queries. Returns what backward needs besides those.
weft::Tensor attend(const Qkv& qkv, const weft::TensorView& context, weft::Stream& stream,
                    const AttentionOptions& options);

/// `qkv`, `context` and `saved` are as attend() left them.
void attend_backward(const Qkv& qkv, const weft::TensorView& context, const weft::TensorView& saved,
                     const weft::TensorView& d_context, const Qkv& d_qkv, weft::Stream& stream,
                     const AttentionOptions& options);

/// For one further token of each sequence, which it adds to the cache. `positions` is i64 [sequences], and on
/// the device, so that one graph serves every step.
void attend_next(const Qkv& qkv, const weft::TensorView& positions, const KvCache& cache,
                 const weft::TensorView& context, weft::Stream& stream, const AttentionOptions& options);

}  // namespace llama

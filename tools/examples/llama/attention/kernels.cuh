#pragma once

// What the forms of attention share, and the calls that attention.cu chooses between.

#include <cstdint>

#include "../kernels/device.cuh"
#include "attention.hpp"

namespace llama {

/// One of attention's tensors, for a kernel.
template <class T>
struct HeadRows {
    explicit HeadRows(const weft::TensorView& view)
        : data(data_of<T>(view)),
          sequence_stride(view.stride(0)),
          stride(view.stride(1)),
          size(view.size(3)) {}

    ON_ANY_DEVICE T* operator()(std::int64_t sequence, std::int64_t position, std::int64_t head) const {
        return data + sequence * sequence_stride + position * stride + head * size;
    }

    T* data;
    std::int64_t sequence_stride;
    std::int64_t stride;
    std::int64_t size;
};

struct alignas(8) Rotation {
    float cosine;
    float sine;
};

/// Rotates `count` features of a query or a key, each together with the one `half` a head on. A `sign` of -1
/// applies the transpose.
template <int count, class T>
ON_ANY_DEVICE void rotate_pairs(T* from, T* to, std::int64_t half, Rotation* rotations, float sign) {
    const Packet<Rotation, count> by = packet_at<count>(rotations);
    Packet<T, count> lower = packet_at<count>(from);
    Packet<T, count> upper = packet_at<count>(from + half);
    for (int i = 0; i < count; ++i) {
        const auto x = static_cast<float>(lower.at[i]);
        const auto y = static_cast<float>(upper.at[i]);
        lower.at[i] = static_cast<T>(x * by.at[i].cosine - sign * y * by.at[i].sine);
        upper.at[i] = static_cast<T>(y * by.at[i].cosine + sign * x * by.at[i].sine);
    }
    packet_at<count>(to) = lower;
    packet_at<count>(to + half) = upper;
}

// Any type, size and device. The queries and keys are rotated. With `positions`, the keys and the values are
// a cache, and each sequence has one query, at its position.
void plain_forward(const Qkv& qkv, const weft::TensorView& positions, std::int64_t window,
                   const weft::TensorView& context, weft::Stream& stream);
void plain_backward(const Qkv& qkv, std::int64_t window, const weft::TensorView& d_context, const Qkv& d_qkv,
                    weft::Stream& stream);

// bf16 on a GPU, with heads of 64, 96 or 128. The queries and keys are rotated, and backward takes their
// gradients back through that.
weft::Tensor flash_forward(const Qkv& qkv, const weft::TensorView& context, weft::Stream& stream,
                           const AttentionOptions& options);
void flash_backward(const Qkv& qkv, const weft::TensorView& context, const weft::TensorView& saved,
                    const weft::TensorView& d_context, const Qkv& d_qkv, weft::Stream& stream,
                    const AttentionOptions& options);

/// All of attend_next(), under the same conditions.
void split_attend_next(const Qkv& qkv, const weft::TensorView& positions, const KvCache& cache,
                       const weft::TensorView& context, weft::Stream& stream,
                       const AttentionOptions& options);

}  // namespace llama

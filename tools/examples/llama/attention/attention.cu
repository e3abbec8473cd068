// The rotary embedding, and the choice between the kernels on tensor cores and the plain ones.

#include <cmath>

#include <weft/copy.hpp>

#include "kernels.cuh"

namespace llama {
namespace {

using std::int64_t;
using weft::DType;
using weft::Stream;
using weft::Tensor;
using weft::TensorView;

#ifdef __CUDACC__
constexpr bool has_cuda = true;
#else
constexpr bool has_cuda = false;
#endif

bool uses_tensor_cores(const weft::Device& device, DType dtype, int64_t head_size) {
    return device.kind() != weft::DeviceKind::cpu && dtype == DType::bf16 &&
           (head_size == 64 || head_size == 96 || head_size == 128);
}

[[maybe_unused]] bool uses_tensor_cores(const Qkv& qkv, const Stream& stream) {
    return uses_tensor_cores(stream.device(), qkv.keys.dtype(), qkv.keys.size(3));
}

template <class T, int count>
void rotate_packets(const TensorView& tensor, const int64_t* first, Rotation* rotations, float sign,
                    Stream& stream) {
    const HeadRows<T> rows(tensor);
    const int64_t length = tensor.size(1);
    const int64_t heads = tensor.size(2);
    const int64_t half = rows.size / 2;
    const int64_t packets = half / count;
    for_each(tensor.element_count() / 2 / count, stream, [=] ON_ANY_DEVICE(int64_t item) {
        const int64_t token = item / packets / heads;
        const int64_t feature = item % packets * count;
        const int64_t position = token % length + (first != nullptr ? first[token / length] : 0);
        T* values = rows(token / length, token % length, item / packets % heads) + feature;
        rotate_pairs<count>(values, values, half, rotations + position * half + feature, sign);
    });
}

/// In place. Each sequence starts at its position in `first`, or without that at 0.
void rotate(const Qkv& qkv, const TensorView& first, const TensorView& rotations, float sign,
            Stream& stream) {
    const auto kernel = qkv.keys.dtype() == DType::f32 ? rotate_packets<float, 1>
                        : qkv.keys.size(3) % 16 == 0   ? rotate_packets<Bf16, 8>
                                                       : rotate_packets<Bf16, 1>;
    kernel(qkv.queries, data_of<int64_t>(first), data_of<Rotation>(rotations), sign, stream);
    kernel(qkv.keys, data_of<int64_t>(first), data_of<Rotation>(rotations), sign, stream);
}

/// `cache` is f32.
void append(const TensorView& fresh, const int64_t* positions, const TensorView& cache, Stream& stream) {
    const Tensor wide(fresh.shape(), DType::f32, stream);
    weft::copy(fresh, wide, stream);
    const float* from = data_of<float>(wide);
    const HeadRows<float> to(cache);
    const int64_t width = fresh.size(2) * fresh.size(3);
    for_each(fresh.element_count(), stream, [=] ON_ANY_DEVICE(int64_t item) {
        to(item / width, positions[item / width], 0)[item % width] = from[item];
    });
}

}  // namespace

Tensor make_rotary_table(const std::vector<float>& frequencies, float scale, int64_t positions,
                         Stream& stream) {
    const int64_t half = std::ssize(frequencies);
    const Tensor uploaded({half}, DType::f32, stream);
    weft::copy_from_host(weft::host_view(frequencies.data(), {half}), uploaded, stream);
    Tensor table({positions, half, 2}, DType::f32, stream);
    const float* per_position = data_of<float>(uploaded);
    Rotation* rotations = data_of<Rotation>(table);
    for_each(positions * half, stream, [=] ON_ANY_DEVICE(int64_t item) {
        const int64_t position = item / half;
        const float angle = static_cast<float>(position) * per_position[item % half];
        rotations[item] = {scale * std::cos(angle), scale * std::sin(angle)};
    });
    return table;
}

DType cache_type(const weft::Device& device, DType dtype, int64_t head_size) {
    return uses_tensor_cores(device, dtype, head_size) ? DType::bf16 : DType::f32;
}

Tensor attend(const Qkv& qkv, const TensorView& context, Stream& stream, const AttentionOptions& options) {
    rotate(qkv, {}, options.rotary_table, 1, stream);
    if constexpr (has_cuda) {
        if (uses_tensor_cores(qkv, stream)) {
            return flash_forward(qkv, context, stream, options);
        }
    }
    plain_forward(qkv, {}, options.window, context, stream);
    return {};
}

void attend_backward(const Qkv& qkv, const TensorView& context, const TensorView& saved,
                     const TensorView& d_context, const Qkv& d_qkv, Stream& stream,
                     const AttentionOptions& options) {
    if constexpr (has_cuda) {
        if (uses_tensor_cores(qkv, stream)) {
            flash_backward(qkv, context, saved, d_context, d_qkv, stream, options);
            return;
        }
    }
    plain_backward(qkv, options.window, d_context, d_qkv, stream);
    rotate(d_qkv, {}, options.rotary_table, -1, stream);
}

void attend_next(const Qkv& qkv, const TensorView& positions, const KvCache& cache, const TensorView& context,
                 Stream& stream, const AttentionOptions& options) {
    if constexpr (has_cuda) {
        if (uses_tensor_cores(qkv, stream)) {
            split_attend_next(qkv, positions, cache, context, stream, options);
            return;
        }
    }
    rotate(qkv, positions, options.rotary_table, 1, stream);
    append(qkv.keys, data_of<int64_t>(positions), cache.keys, stream);
    append(qkv.values, data_of<int64_t>(positions), cache.values, stream);
    plain_forward({qkv.queries, cache.keys, cache.values}, positions, options.window, context, stream);
}

}  // namespace llama

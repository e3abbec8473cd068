#include <algorithm>
#include <cmath>

#include <weft/copy.hpp>
#include <weft/fill.hpp>
#include <weft/objects.hpp>

#include "device.cuh"
#include "finite.hpp"

namespace llama {

void flag_non_finite(const weft::TensorView& values, const weft::TensorView& flag, weft::Stream& stream) {
    const bool is_f32 = values.dtype() == weft::DType::f32;
    const void* data = values.data();
    std::int64_t* found = data_of<std::int64_t>(flag);
    for_each(values.element_count(), stream, [=] ON_ANY_DEVICE(std::int64_t item) {
        constexpr std::uint16_t bf16_exponent = 0x7f80;
        if (is_f32 ? !std::isfinite(static_cast<const float*>(data)[item])
                   : (static_cast<const std::uint16_t*>(data)[item] & bf16_exponent) == bf16_exponent) {
            *found = 1;
        }
    });
}

std::string find_non_finite(const weft::Group& group, std::span<const weft::ShardedTensor> tensors,
                            weft::Stream& stream) {
    const weft::Tensor flags({std::ssize(tensors)}, weft::DType::i64, stream);
    weft::fill(flags, 0, stream);
    for (std::int64_t index = 0; index < flags.size(0); ++index) {
        flag_non_finite(tensors[index].tensor, flags.rows({index, index + 1}), stream);
    }
    const std::vector<std::int64_t> found = weft::to_vector<std::int64_t>(flags, stream);
    const auto first = std::find(found.begin(), found.end(), 1);
    const std::vector<std::string> names =
        weft::all_gather_bytes(group, first == found.end() ? "" : tensors[first - found.begin()].name);
    return *std::max_element(names.begin(), names.end());
}

void refuse_non_finite(const weft::Group& group, std::span<const weft::ShardedTensor> tensors,
                       weft::Stream& stream) {
    if (const std::string name = find_non_finite(group, tensors, stream); !name.empty()) {
        throw weft::FileError("tensor '" + name +
                              "' is not finite: it holds NaN, infinity, or a value too large for " +
                              std::string(weft::to_string(tensors.front().tensor.dtype())));
    }
}

}  // namespace llama

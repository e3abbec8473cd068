#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include <weft/shard.hpp>
#include <weft/tensor.hpp>

namespace weft::detail {

/// The most host memory that reading or writing one tensor stages through.
constexpr std::int64_t max_block_bytes = std::int64_t{16} << 20;

/// Cuts `part` into blocks of at most max_block_bytes, and visits them in row-major order. `view` has the
/// part's local shape; `visit` gets each block and the matching slice of it. `dtype` is the type that is
/// staged.
inline void for_each_block(const Shard& part, const TensorView& view, DType dtype,
                           const std::function<void(const Shard&, const TensorView&)>& visit) {
    const std::int64_t bytes = view.element_count() * size_of(dtype);
    if (bytes <= max_block_bytes) {
        if (bytes > 0) {
            visit(part, view);
        }
        return;
    }
    int axis = 0;
    while (view.size(axis) == 1) {
        ++axis;
    }
    const std::int64_t size = view.size(axis);
    const std::int64_t step = std::max<std::int64_t>(1, max_block_bytes / (bytes / size));
    const std::int64_t origin = part.ranges[static_cast<std::size_t>(axis)].begin;
    Shard block = part;
    for (std::int64_t begin = 0; begin < size; begin += step) {
        const std::int64_t end = std::min(size, begin + step);
        block.ranges[static_cast<std::size_t>(axis)] = {origin + begin, origin + end};
        for_each_block(block, view.slice(axis, {begin, end}), dtype, visit);
    }
}

}  // namespace weft::detail

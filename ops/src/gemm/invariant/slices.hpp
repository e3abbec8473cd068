#pragma once

// Under GemmPolicy::invariant, a sum that ranks may share is cut into the same slices at every number of
// ranks. Each slice is summed and rounded by itself, and the results are added in order.

#include <algorithm>
#include <cstdint>

#include <weft/shape.hpp>

namespace weft::detail {

/// Also the most ranks.
constexpr int slice_count = 8;
/// Slices of features begin at multiples of this, so they keep the alignment of rows and of blocks of scales.
constexpr std::int64_t slice_unit = 128;
/// The most memory that a call spends on its slices' sums, unless one row needs more.
constexpr std::int64_t most_slice_bytes = std::int64_t{128} << 20;

/// One of `parts` ranges of [0, total), as even as whole units allow. The first ones take the units left
/// over, and the last unit may be short. So a run of such ranges is itself split in this way.
constexpr Range split_in_units(std::int64_t total, std::int64_t parts, std::int64_t part, std::int64_t unit) {
    const std::int64_t units = total / unit + (total % unit != 0 ? 1 : 0);
    const auto bound = [&](std::int64_t index) {
        const std::int64_t before = units / parts * index + std::min(units % parts, index);
        return before == units ? total : before * unit;
    };
    return {bound(part), bound(part + 1)};
}

constexpr Range slice_range(std::int64_t total, std::int64_t slice, std::int64_t unit = slice_unit) {
    return split_in_units(total, slice_count, slice, unit);
}

/// The slices that a rank holds. The first rank has the most.
constexpr Range slices_of_rank(int ranks, int rank) {
    return split_in_units(slice_count, ranks, rank, 1);
}

/// What those slices cover of [0, total).
constexpr Range sliced_shard(std::int64_t total, int ranks, int rank, std::int64_t unit = slice_unit) {
    const Range slices = slices_of_rank(ranks, rank);
    return {slice_range(total, slices.begin, unit).begin, slice_range(total, slices.end - 1, unit).end};
}

}  // namespace weft::detail

#pragma once

#include <algorithm>
#include <cstdint>

#include "scalar.hpp"

namespace weft::detail {

/// The size of as few chunks as fit in `most_bytes`: nearly equal, and in whole GEMM tiles if one fits. A
/// chunk has at least one row, unless there are none.
inline std::int64_t rows_per_chunk(std::int64_t rows, std::int64_t row_bytes, std::int64_t most_bytes) {
    constexpr std::int64_t gemm_tile = 128;
    const std::int64_t most = std::max<std::int64_t>(most_bytes / std::max<std::int64_t>(row_bytes, 1), 1);
    if (rows <= most) {
        return rows;
    }
    const std::int64_t unit = most >= gemm_tile ? gemm_tile : 1;
    const std::int64_t units = ceil_div(rows, unit);
    return ceil_div(units, ceil_div(units, most / unit)) * unit;
}

}  // namespace weft::detail

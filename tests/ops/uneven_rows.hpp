#pragma once

#include <cstdint>
#include <vector>

#include <weft/partition.hpp>

#include "support/environment.hpp"

namespace weft::test {

/// Rank 0 has no rows unless it is alone, and each later rank has more than the one before.
inline Partition uneven_rows(std::int64_t total) {
    const std::int64_t ranks = world().size();
    std::vector<std::int64_t> sizes;
    std::int64_t left = total;
    for (std::int64_t rank = 0; rank + 1 < ranks; ++rank) {
        left -= sizes.emplace_back(total * rank / (ranks * (ranks - 1) / 2));
    }
    sizes.push_back(left);
    return Partition::from_sizes(sizes);
}

inline Range own_uneven_rows(std::int64_t total) {
    return uneven_rows(total).range(world().rank());
}

}  // namespace weft::test

#pragma once

#include "kernels/routing/choice.hpp"

namespace weft::detail {

/// Copies the rows of the slots that chose one of some experts, and gives the other slots -1. An item is a
/// slot.
struct SelectRows {
    static constexpr int lanes = 1;

    WEFT_HOST_DEVICE std::int64_t count() const { return tokens * top_k; }

    WEFT_HOST_DEVICE void operator()(std::int64_t item) const {
        const std::int64_t token = item / top_k;
        const std::int64_t slot = item % top_k;
        const std::int32_t id = ids[token][slot];
        selected[token][slot] = id >= experts.begin && id < experts.end ? rows[token][slot] : -1;
    }

    std::int64_t tokens = 0;
    std::int64_t top_k = 1;
    Slots ids{};
    Slots rows{};
    Range experts{};
    Slots selected{};
};

}  // namespace weft::detail

#pragma once

#include <cstddef>

#include "kernels/routing/choice.hpp"

namespace weft::detail {

/// Copies the rows of the tokens that have one of `experts`. Without a source, it instead fills the rows of
/// all other tokens with zeros. Both matrices are contiguous, and either may be another rank's.
struct RowMove {
    WEFT_HOST_DEVICE bool names_expert(std::int64_t row, int slot) const {
        return ids[row][slot] >= experts.begin && ids[row][slot] < experts.end;
    }

    Slots ids{};
    int top_k = 0;
    Range experts{};
    const std::byte* source = nullptr;
    std::byte* target = nullptr;
    std::int64_t rows = 0;
    std::int64_t row_bytes = 0;
};

}  // namespace weft::detail

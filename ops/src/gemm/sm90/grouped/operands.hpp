#pragma once

// A GroupedOperand as the Hopper kernels load it.

#include <cstddef>
#include <cstdint>

#include "gemm/sm90/tile_source.hpp"
#include "kernels/grouped/operands.hpp"

namespace weft::detail::sm90 {

/// Rows of `bytes` bytes, aligned to 16, that are picked as they load. See GroupedOperand.
struct GatheredRows {
    const std::byte* data = nullptr;
    const std::int32_t* order = nullptr;  ///< Null if nothing is gathered.
    std::int64_t stride = 0;              ///< In bytes.
    int stored_rows = 0;
    int bytes = 0;
};

/// The matrices of an operand, each `rows` x `columns` elements as stored. It cannot be mapped unless its
/// rows are dense.
ByteStack byte_stack(const StackedMatrix& matrix, std::int64_t groups, std::int64_t rows,
                     std::int64_t columns);

/// For an operand whose rows have `columns` elements.
GatheredRows gathered_rows(const GroupedOperand& operand, std::int64_t columns);

}  // namespace weft::detail::sm90

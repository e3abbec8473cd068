#include "gemm/sm90/grouped/operands.hpp"

namespace weft::detail::sm90 {

ByteStack byte_stack(const StackedMatrix& matrix, std::int64_t groups, std::int64_t rows,
                     std::int64_t columns) {
    const std::int64_t element = size_of(matrix.first.dtype);
    return {.data = matrix.first.data,
            .row_bytes = matrix.first.column_stride == 1 ? columns * element : 0,
            .rows = rows,
            .row_stride = matrix.first.row_stride * element,
            .matrices = groups,
            .matrix_stride = matrix.group_bytes};
}

GatheredRows gathered_rows(const GroupedOperand& operand, std::int64_t columns) {
    const ByteStack rows = byte_stack(operand.values, 1, operand.stored_rows, columns);
    return {.data = static_cast<const std::byte*>(rows.data),
            .order = operand.order,
            .stride = rows.row_stride,
            .stored_rows = static_cast<int>(rows.rows),
            .bytes = static_cast<int>(rows.row_bytes)};
}

}  // namespace weft::detail::sm90

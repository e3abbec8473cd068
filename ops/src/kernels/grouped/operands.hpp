#pragma once

// The groups and the operands of a grouped product, as host loops and kernels read them.

#include "kernels/quantize/quantized_matrix.hpp"
#include "kernels/support/row_piece.hpp"

namespace weft::detail {

/// Which rows each group has.
struct Groups {
    /// One group, which the host knows.
    static Groups single(Range rows) { return {.count = 1, .bounds = rows, .most_rows = rows.size()}; }
    /// From i32 [groups + 1], within `rows` rows.
    static Groups from_offsets(const TensorView& offsets, std::int64_t rows) {
        const auto* first = static_cast<const std::int32_t*>(offsets.data());
        return {first, first + 1, offsets.size(0) - 1, {0, rows}, rows};
    }

    /// Of a group, to choose kernels by.
    std::int64_t mean_rows() const { return ceil_div(usual_rows < 0 ? most_rows : usual_rows, count); }

    /// Within `bounds`, whatever the device's memory holds.
    WEFT_HOST_DEVICE Range rows_of(std::int64_t group) const {
        if (begins == nullptr) {
            return bounds;
        }
        const auto clamped = [&](std::int64_t row, std::int64_t least) {
            return row < least ? least : row > bounds.end ? bounds.end : row;
        };
        const std::int64_t begin = clamped(begins[group], bounds.begin);
        return {begin, clamped(ends[group], begin)};
    }

    const std::int32_t* begins = nullptr;
    const std::int32_t* ends = nullptr;
    std::int64_t count = 0;
    Range bounds{};
    std::int64_t most_rows = 0;    ///< In all groups together. It sizes the grid.
    std::int64_t usual_rows = -1;  ///< Under even loads, if that is known to be fewer.
};

/// A matrix for each group.
struct StackedMatrix {
    StackedMatrix() = default;
    /// [groups, rows, columns], or one matrix for all groups.
    explicit StackedMatrix(const TensorView& view) {
        if (view.element_count() == 0) {
            return;
        }
        first = MatrixRef(TensorView(view.data(), view.dtype(), {view.size(-2), view.size(-1)},
                                     {view.stride(-2), view.stride(-1)}, view.location()));
        group_bytes = view.axes() == 3 ? view.stride(0) * size_of(view.dtype()) : 0;
        first.aligned_rows = first.aligned_rows && group_bytes % 16 == 0;
    }

    WEFT_HOST_DEVICE MatrixRef of(std::int64_t group) const {
        MatrixRef matrix = first;
        matrix.data = static_cast<char*>(first.data) + group * group_bytes;
        return matrix;
    }

    MatrixRef first{};
    std::int64_t group_bytes = 0;
};

/// One side of a product. It is read in pieces along its rows.
struct GroupedOperand {
    /// A matrix whose row i is row `order[i]` of `matrix`. Without an order, the matrix itself.
    static GroupedOperand gathered(const TensorView& matrix, const TensorView& order = {}) {
        return {.values = StackedMatrix(matrix),
                .order = static_cast<const std::int32_t*>(order.data()),
                .stored_rows = matrix.size(0)};
    }

    /// Where a row is stored, or -1 if nowhere.
    WEFT_HOST_DEVICE std::int64_t stored_row(std::int64_t row) const {
        if (order == nullptr) {
            return row;
        }
        const std::int64_t stored = order[row];
        return stored >= 0 && stored < stored_rows ? stored : -1;
    }

    /// `at` is in a stored row.
    WEFT_HOST_DEVICE Piece load_stored(std::int64_t group, PiecePosition at) const {
        if (format.type == WeightType::plain) {
            return load_piece(values.of(group), at);
        }
        QuantizedMatrix matrix;
        matrix.format = format;
        matrix.values = values.of(group);
        matrix.scales = scales.of(group);
        matrix.zero_points = zero_points.of(group);
        Piece piece{};
        matrix.for_each_in_row(at.row, at.column, at.count, [&](int i, float value) { piece[i] = value; });
        return piece;
    }

    WEFT_HOST_DEVICE Piece load(std::int64_t group, PiecePosition at) const {
        const std::int64_t row = stored_row(at.row);
        return row < 0 ? Piece{} : load_stored(group, at.in_row(row));
    }

    StackedMatrix values{};
    const std::int32_t* order = nullptr;
    std::int64_t stored_rows = 0;
    bool rows_are_k = false;  ///< Whether the product sums down its rows, and not along them.
    WeightFormat format{};
    StackedMatrix scales{};
    StackedMatrix zero_points{};
};

}  // namespace weft::detail

#include "gemm/problem.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "aliasing.hpp"
#include "gemm/blas_call.hpp"

namespace weft::detail {

bool join_views(TensorView& first, const TensorView& second, int axis) {
    if (!first || !second) {
        return !first && !second;
    }
    const std::int64_t step = first.size(axis) * first.stride(axis) * size_of(first.dtype());
    if (first.dtype() != second.dtype() || first.strides() != second.strides() ||
        reinterpret_cast<std::intptr_t>(first.data()) + step !=
            reinterpret_cast<std::intptr_t>(second.data())) {
        return false;
    }
    const Shape shape = first.shape().with(axis, first.size(axis) + second.size(axis));
    first = TensorView(first.data(), first.dtype(), shape, first.strides(), first.location());
    return true;
}

namespace {

/// Each tile keeps its own scale.
bool join(Operand& first, const Operand& second, int axis) {
    return !first.scale && !second.scale && join_views(first.values, second.values, axis);
}

bool join(Output& first, const Output& second, int axis) {
    auto& left = std::get<LinearEpilogue>(first.epilogue);
    const auto& right = std::get<LinearEpilogue>(second.epilogue);
    const bool bias_joins = axis == 1 ? join_views(left.bias, right.bias, 0)
                                      : (!left.bias && !right.bias) || same_view(left.bias, right.bias);
    return bias_joins && join_views(left.residual, right.residual, axis) &&
           join_views(first.values, second.values, axis);
}

/// Whether grid row or column `line` continues the one before it. With `commit`, that one is extended over
/// it.
template <class Tile>
bool join_line(Grid<Tile>& grid, int axis, std::size_t line, bool commit) {
    for (std::size_t i = 0; i < grid.lines(1 - axis); ++i) {
        Tile& before = axis == 0 ? grid(line - 1, i) : grid(i, line - 1);
        Tile joined = before;
        if (!join(joined, axis == 0 ? grid(line, i) : grid(i, line), axis)) {
            return false;
        }
        if (commit) {
            before = joined;
        }
    }
    return true;
}

/// Drops the empty tiles along one of m, n and k, keeping at least one, and merges neighbours in memory.
/// That dimension is axis `first_axis` of `first`, and `second_axis` of `second`.
template <class Tile>
void simplify_along(Grid<Operand>& first, int first_axis, Grid<Tile>& second, int second_axis) {
    const auto erase = [&](std::size_t line) {
        first.erase_line(first_axis, line);
        second.erase_line(second_axis, line);
    };
    for (std::size_t line = first.lines(first_axis); line-- > 0 && first.lines(first_axis) > 1;) {
        if ((first_axis == 0 ? first(line, 0) : first(0, line)).size(first_axis) == 0) {
            erase(line);
        }
    }
    for (std::size_t line = first.lines(first_axis) - 1; line > 0; --line) {
        if (join_line(first, first_axis, line, false) && join_line(second, second_axis, line, false)) {
            join_line(first, first_axis, line, true);
            join_line(second, second_axis, line, true);
            erase(line);
        }
    }
}

/// d' = b' a'. A bias would become a column, so problems with one stay as they are.
void turn_if_column_major(GemmProblem& problem) {
    if (std::ranges::all_of(problem.d, [](const Output& tile) {
            return !is_row_major(tile.values) && !std::get<LinearEpilogue>(tile.epilogue).bias;
        })) {
        problem.a = std::exchange(problem.b, problem.a.transposed()).transposed();
        problem.d = problem.d.transposed();
    }
}

std::int64_t total_size(const Grid<Operand>& grid, int axis) {
    std::int64_t total = 0;
    for (std::size_t line = 0; line < grid.lines(axis); ++line) {
        total += (axis == 0 ? grid(line, 0) : grid(0, line)).size(axis);
    }
    return total;
}

}  // namespace

void GemmProblem::simplify() {
    if (epilogue<LinearEpilogue>() == nullptr) {
        return;
    }
    for_each_tile(d, [&](TileIndex at, Output& tile) {
        if (TensorView& sums = std::get<LinearEpilogue>(tile.epilogue).a_row_sums) {
            if (sums.element_count() > 0) {
                column_sums.push_back({a(at.row, 0).values.transposed(), sums, accumulate});
            }
            sums = {};
        }
    });
    if (m() == 0 || n() == 0) {
        d = {};
        return;
    }
    simplify_along(a, 0, d, 0);
    simplify_along(b, 1, d, 1);
    simplify_along(a, 1, b, 0);
    if (flagged == nullptr && !has_block_scales()) {
        turn_if_column_major(*this);
    }
}

bool GemmProblem::has_block_scales() const {
    const auto has_blocks = [](const Operand& operand) { return operand.blocks.has_value(); };
    return quantized_gate || std::ranges::any_of(b, has_blocks) || std::ranges::any_of(a, has_blocks);
}

void GemmProblem::cut_into_slices(bool in_f32) {
    k_slices = slice_count;
    slices_in_f32 = in_f32;
    for (int slice = 0; slice < k_slices; ++slice) {
        slice_bounds[slice + 1] = slice_range(k(), slice).end;
    }
}

std::int64_t GemmProblem::m() const {
    return total_size(a, 0);
}

std::int64_t GemmProblem::n() const {
    return total_size(b, 1);
}

std::int64_t GemmProblem::k() const {
    return total_size(a, 1);
}

}  // namespace weft::detail

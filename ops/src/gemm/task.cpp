#include "gemm/task.hpp"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>

#include "check.hpp"
#include "gemm/problem_views.hpp"

namespace weft::detail {

namespace {

/// Extends `first` over `second` if that continues it along `axis` in memory. Two absent views join too.
bool join(TensorView& first, const TensorView& second, int axis) {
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

bool join(Epilogue& first, const Epilogue& second, int axis) {
    auto& left = std::get<LinearEpilogue>(first);
    const auto& right = std::get<LinearEpilogue>(second);
    const bool bias_joins = axis == 1 ? join(left.bias, right.bias, 0)
                                      : (!left.bias && !right.bias) || same_view(left.bias, right.bias);
    return bias_joins && join(left.residual, right.residual, axis);
}

template <class Tile>
void erase_line(std::vector<std::vector<Tile>>& grid, int axis, std::size_t line) {
    const auto offset = static_cast<std::ptrdiff_t>(line);
    if (axis == 0) {
        grid.erase(grid.begin() + offset);
        return;
    }
    for (std::vector<Tile>& row : grid) {
        row.erase(row.begin() + offset);
    }
}

/// Joins grid row or column `line` onto the one before it. On failure the grid is left half changed.
template <class Tile>
bool join_line(std::vector<std::vector<Tile>>& grid, int axis, std::size_t line) {
    const std::size_t length = axis == 0 ? grid[0].size() : grid.size();
    for (std::size_t i = 0; i < length; ++i) {
        if (!(axis == 0 ? join(grid[line - 1][i], grid[line][i], 0)
                        : join(grid[i][line - 1], grid[i][line], 1))) {
            return false;
        }
    }
    erase_line(grid, axis, line);
    return true;
}

enum class Dimension : std::uint8_t { m, n, k };

/// Whether apply(grid, axis) holds for all grids that have the dimension.
template <class Apply>
bool all_along(GemmProblem& problem, Dimension dimension, const Apply& apply) {
    if (dimension == Dimension::k) {
        return apply(problem.a, 1) && apply(problem.b, 0);
    }
    const int axis = dimension == Dimension::m ? 0 : 1;
    return apply(axis == 0 ? problem.a : problem.b, axis) && apply(problem.d, axis) &&
           apply(problem.epilogues, axis);
}

std::vector<std::int64_t> tile_sizes(const GemmProblem& problem, Dimension dimension) {
    std::vector<std::int64_t> sizes;
    if (dimension == Dimension::n) {
        for (const TensorView& tile : problem.b[0]) {
            sizes.push_back(tile.size(1));
        }
    } else {
        for (const std::vector<TensorView>& row : dimension == Dimension::m ? problem.a : problem.b) {
            sizes.push_back(row[0].size(0));
        }
    }
    return sizes;
}

std::int64_t total_size(const GemmProblem& problem, Dimension dimension) {
    const std::vector<std::int64_t> sizes = tile_sizes(problem, dimension);
    return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
}

/// Keeps one tile even if all are empty.
void drop_empty_tiles(GemmProblem& problem, Dimension dimension) {
    const std::vector<std::int64_t> sizes = tile_sizes(problem, dimension);
    std::size_t left = sizes.size();
    for (std::size_t line = sizes.size(); line-- > 0 && left > 1;) {
        if (sizes[line] == 0) {
            all_along(problem, dimension, [&](auto& grid, int axis) {
                erase_line(grid, axis, line);
                return true;
            });
            if (dimension == Dimension::n && !problem.b_scales.empty()) {
                problem.b_scales.erase(problem.b_scales.begin() + static_cast<std::ptrdiff_t>(line));
            }
            --left;
        }
    }
}

void merge_neighbours(GemmProblem& problem, Dimension dimension) {
    if (!problem.b_scales.empty()) {
        return;  // Each tile keeps its own scale.
    }
    for (std::size_t line = tile_sizes(problem, dimension).size() - 1; line > 0; --line) {
        GemmProblem merged = problem;
        if (all_along(merged, dimension, [&](auto& grid, int axis) { return join_line(grid, axis, line); })) {
            problem = std::move(merged);
        }
    }
}

/// d' = b' a'. A bias would become a column, so problems with one stay as they are.
void turn_if_column_major(GemmProblem& problem) {
    bool turn = problem.b_scales.size() <= 1;
    for_each_tile(problem.d, [&](TileIndex at, const TensorView& tile) {
        turn = turn && !is_row_major(tile) &&
               !std::get<LinearEpilogue>(problem.epilogues[at.row][at.column]).bias;
    });
    if (!turn) {
        return;
    }
    std::vector<std::vector<Epilogue>> epilogues(problem.d[0].size());
    for_each_tile(problem.epilogues, [&](TileIndex at, const Epilogue& epilogue) {
        epilogues[at.column].emplace_back(
            LinearEpilogue{.residual = std::get<LinearEpilogue>(epilogue).residual.transposed()});
    });
    problem.epilogues = std::move(epilogues);
    problem.a = transposed(std::exchange(problem.b, transposed(problem.a)));
    problem.d = transposed(problem.d);
    if (!problem.b_scales.empty()) {
        std::swap(problem.a_scale, problem.b_scales[0]);
    }
}

}  // namespace

GemmProblem GemmProblem::dense(const TensorView& a, const TensorView& b, const TensorView& d,
                               const Epilogue& epilogue, bool accumulate, const GemmPolicy& policy) {
    return {.a = {{a}},
            .b = {{b}},
            .d = {{d}},
            .epilogues = {{epilogue}},
            .accumulate = accumulate,
            .policy = policy};
}

GemmTask::GemmTask(GemmProblem problem, std::optional<FlaggedLaunch> launch)
    : GemmProblem(std::move(problem)), flagged(std::move(launch)) {
    epilogues.resize(d.size(), std::vector<Epilogue>(d[0].size()));
    if (epilogue<LinearEpilogue>() == nullptr) {
        return;
    }
    for_each_tile(epilogues, [&](TileIndex at, Epilogue& tile_epilogue) {
        const TensorView sums = std::exchange(std::get<LinearEpilogue>(tile_epilogue).a_row_sums, {});
        if (sums.element_count() > 0) {
            column_sums.push_back({a[at.row][0].transposed(), sums, accumulate});
        }
    });
    if (m() == 0 || n() == 0) {
        d.clear();
        epilogues.clear();
        return;
    }
    for (const Dimension dimension : {Dimension::m, Dimension::n, Dimension::k}) {
        drop_empty_tiles(*this, dimension);
        merge_neighbours(*this, dimension);
    }
    if (!flagged) {
        turn_if_column_major(*this);
    }
}

std::int64_t GemmTask::m() const {
    return total_size(*this, Dimension::m);
}

std::int64_t GemmTask::n() const {
    return total_size(*this, Dimension::n);
}

std::int64_t GemmTask::k() const {
    return total_size(*this, Dimension::k);
}

std::optional<BlasLayout> blas_layout(const TensorView& matrix) {
    for (const int dense : {1, 0}) {
        const std::int64_t length = std::max<std::int64_t>(matrix.size(dense), 1);
        const std::int64_t leading = matrix.size(1 - dense) <= 1 ? length : matrix.stride(1 - dense);
        // Both OpenBLAS and some cuBLASLt kernels hold the leading dimension in 32 bits.
        const bool reachable = leading == length || leading * size_of(matrix.dtype()) <= INT32_MAX;
        if ((length == 1 || matrix.stride(dense) == 1) && leading >= length && reachable) {
            return BlasLayout{.row_major = dense == 1, .leading = leading};
        }
    }
    return std::nullopt;
}

}  // namespace weft::detail

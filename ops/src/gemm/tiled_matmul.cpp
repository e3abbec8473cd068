#include <algorithm>

#include <weft/tiled_matmul.hpp>

#include "gemm/prepared_gemm.hpp"
#include "gemm/validate.hpp"

namespace weft {

using detail::Check;
using detail::GemmProblem;
using detail::Grid;
using detail::Operand;
using detail::Output;
using detail::PreparedGemm;

namespace {

template <class Tile>
Grid<Tile> to_grid(const Check& check, const char* name, const TileGrid& tiles) {
    Grid<Tile> grid(tiles.size(), tiles.empty() ? 0 : tiles[0].size());
    for (std::size_t row = 0; row < tiles.size(); ++row) {
        check.that(tiles[row].size() == grid.columns(),
                   "the grid of {} is ragged: row {} has {} tiles, but row 0 has {}", name, row,
                   tiles[row].size(), grid.columns());
        for (std::size_t column = 0; column < grid.columns(); ++column) {
            grid(row, column).values = tiles[row][column];
        }
    }
    return grid;
}

GemmProblem product(const Check& check, const TileGrid& a, const TileGrid& b, const TileGrid& output,
                    const char* output_name, const TiledMatmulOptions& options) {
    check.that(!options.policy.invariant,
               "policy.invariant is set, but the order of the sums depends on where the tiles lie: use gemm");
    return {.a = to_grid<Operand>(check, "a", a),
            .b = to_grid<Operand>(check, "b", b),
            .d = to_grid<Output>(check, output_name, output),
            .accumulate = options.accumulate,
            .policy = options.policy};
}

PreparedGemm prepare(const Check& check, const TileGrid& a, const TileGrid& b, const TileGrid& output,
                     const char* output_name, const TiledMatmulOptions& options, Stream& stream) {
    const GemmProblem problem = product(check, a, b, output, output_name, options);
    validate(check, problem, output_name);
    return {problem, stream};
}

template <class Visit>
void for_each_view_in(const TileGrid& grid, const Visit& visit) {
    for (const std::vector<TensorView>& row : grid) {
        std::ranges::for_each(row, visit);
    }
}

void check_apart(const Check& check, const char* first_name, const TileGrid& first, const char* second_name,
                 const TileGrid& second) {
    for_each_view_in(first, [&](const TensorView& left) {
        for_each_view_in(second,
                         [&](const TensorView& right) { check.apart(first_name, left, second_name, right); });
    });
}

}  // namespace

TileGrid transposed(const TileGrid& grid) {
    TileGrid flipped(grid.empty() ? 0 : grid[0].size());
    for (std::size_t row = 0; row < grid.size(); ++row) {
        Check("transposed")
            .that(grid[row].size() == flipped.size(),
                  "the grid is ragged: row {} has {} tiles, but row 0 has {}", row, grid[row].size(),
                  flipped.size());
        for (std::size_t column = 0; column < flipped.size(); ++column) {
            flipped[column].push_back(grid[row][column].transposed());
        }
    }
    return flipped;
}

void tiled_matmul(const TileGrid& a, const TileGrid& b, const TileGrid& c, Stream& stream,
                  const TiledMatmulOptions& options) {
    prepare(Check("tiled_matmul", stream.device()), a, b, c, "c", options, stream).run(stream);
}

std::vector<std::vector<Tensor>> tiled_matmul(const TileGrid& a, const TileGrid& b, Stream& stream,
                                              const GemmPolicy& policy) {
    const Check check("tiled_matmul", stream.device());
    detail::validate_grid(check, "a", to_grid<Operand>(check, "a", a));
    detail::validate_grid(check, "b", to_grid<Operand>(check, "b", b));
    std::vector<std::vector<Tensor>> tiles(a.size());
    TileGrid views(a.size());
    for (std::size_t row = 0; row < a.size(); ++row) {
        for (const TensorView& b_tile : b[0]) {
            views[row].push_back(
                tiles[row].emplace_back(Shape{a[row][0].size(0), b_tile.size(1)}, a[0][0].dtype(), stream));
        }
    }
    tiled_matmul(a, b, views, stream, {.policy = policy});
    return tiles;
}

void tiled_matmul_backward(const TileGrid& a, const TileGrid& b, const TileGrid& dc, const TileGrid& da,
                           const TileGrid& db, Stream& stream, const TiledMatmulOptions& options) {
    const Check check("tiled_matmul_backward", stream.device());
    // Shapes are checked as those of the forward product, so that messages use the caller's names.
    detail::validate_shapes(check, product(check, a, b, dc, "dc", options), "dc");
    for_each_view_in(dc, [&](const TensorView& tile) { check.dtype("dc", tile, a[0][0].dtype()); });
    check_apart(check, "da", da, "a", a);
    check_apart(check, "da", da, "db", db);
    check_apart(check, "db", db, "b", b);

    std::vector<PreparedGemm> products;
    if (!da.empty()) {
        products.push_back(prepare(check, dc, transposed(b), da, "da", options, stream));
    }
    if (!db.empty()) {
        products.push_back(prepare(check, transposed(a), dc, db, "db", options, stream));
    }
    for (PreparedGemm& gradient : products) {
        gradient.run(stream);
    }
}

}  // namespace weft

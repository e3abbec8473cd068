#include <weft/tiled_matmul.hpp>

#include "gemm/prepared_gemm.hpp"
#include "gemm/problem_views.hpp"
#include "gemm/validate.hpp"

namespace weft {

using detail::Check;
using detail::for_each_tile;
using detail::GemmProblem;
using detail::PreparedGemm;
using detail::TileIndex;

namespace {

GemmProblem product(const TileGrid& a, const TileGrid& b, const TileGrid& output, const char* output_name,
                    const TiledMatmulOptions& options) {
    return {.a = a,
            .b = b,
            .d = output,
            .accumulate = options.accumulate,
            .policy = options.policy,
            .output_name = output_name};
}

void check_apart(const Check& check, const char* first_name, const TileGrid& first, const char* second_name,
                 const TileGrid& second) {
    for_each_tile(first, [&](TileIndex, const TensorView& left) {
        for_each_tile(second, [&](TileIndex, const TensorView& right) {
            check.apart(first_name, left, second_name, right);
        });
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
    }
    for_each_tile(
        grid, [&](TileIndex at, const TensorView& tile) { flipped[at.column].push_back(tile.transposed()); });
    return flipped;
}

void tiled_matmul(const TileGrid& a, const TileGrid& b, const TileGrid& c, Stream& stream,
                  const TiledMatmulOptions& options) {
    PreparedGemm(Check("tiled_matmul", stream.device()), product(a, b, c, "c", options), stream).run(stream);
}

std::vector<std::vector<Tensor>> tiled_matmul(const TileGrid& a, const TileGrid& b, Stream& stream,
                                              const GemmPolicy& policy) {
    const Check check("tiled_matmul", stream.device());
    detail::validate_grid(check, "a", a);
    detail::validate_grid(check, "b", b);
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
    detail::validate_shapes(check, product(a, b, dc, "dc", options));
    for_each_tile(dc, [&](TileIndex, const TensorView& tile) { check.dtype("dc", tile, a[0][0].dtype()); });
    check_apart(check, "da", da, "a", a);
    check_apart(check, "da", da, "db", db);
    check_apart(check, "db", db, "b", b);

    std::vector<PreparedGemm> products;
    if (!da.empty()) {
        products.emplace_back(check, product(dc, transposed(b), da, "da", options), stream);
    }
    if (!db.empty()) {
        products.emplace_back(check, product(transposed(a), dc, db, "db", options), stream);
    }
    for (PreparedGemm& gradient : products) {
        gradient.run(stream);
    }
}

}  // namespace weft

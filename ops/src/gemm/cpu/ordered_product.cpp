#include "gemm/cpu/ordered_product.hpp"

#include <algorithm>
#include <array>
#include <vector>

namespace weft::detail {
namespace {

constexpr int lanes = 4;
constexpr int tile_rows = 4;
constexpr int tile_columns = 2 * lanes;

using Lanes = float __attribute__((vector_size(lanes * sizeof(float))));

struct TileRow {
    float at(std::int64_t column) const { return column < lanes ? low[column] : high[column - lanes]; }

    Lanes low;
    Lanes high;
};

/// Tiles at the edges are padded, so that the same instructions compute every element. A compiler may fuse a
/// product into its sum in one loop and not in another.
std::array<TileRow, tile_rows> multiply_tile(const std::array<const float*, tile_rows>& rows,
                                             std::int64_t stride, const std::vector<TileRow>& panel) {
    std::array<TileRow, tile_rows> sums{};
    std::int64_t place = 0;
    for (const TileRow& factors : panel) {
#pragma GCC unroll 4
        for (int row = 0; row < tile_rows; ++row) {
            sums[row].low += rows[row][place] * factors.low;
            sums[row].high += rows[row][place] * factors.high;
        }
        place += stride;
    }
    return sums;
}

}  // namespace

void ordered_product(const HostMatrix& a, const HostMatrix& b, float* product, std::int64_t m, std::int64_t n,
                     std::int64_t k) {
    std::vector<TileRow> panel(static_cast<std::size_t>(k));
    for (std::int64_t left = 0; left < n; left += tile_columns) {
        for (std::int64_t l = 0; l < k; ++l) {
            const auto at = [&](int column) {
                return b.data[l * b.row_stride + std::min(left + column, n - 1) * b.column_stride];
            };
            panel[l] = {Lanes{at(0), at(1), at(2), at(3)}, Lanes{at(4), at(5), at(6), at(7)}};
        }
        for (std::int64_t top = 0; top < m; top += tile_rows) {
            std::array<const float*, tile_rows> rows{};
            for (int row = 0; row < tile_rows; ++row) {
                rows[row] = a.data + std::min(top + row, m - 1) * a.row_stride;
            }
            const std::array<TileRow, tile_rows> sums = multiply_tile(rows, a.column_stride, panel);
            for (std::int64_t row = top; row < std::min(top + tile_rows, m); ++row) {
                for (std::int64_t column = left; column < std::min(left + tile_columns, n); ++column) {
                    product[row * n + column] = sums[row - top].at(column - left);
                }
            }
        }
    }
}

}  // namespace weft::detail

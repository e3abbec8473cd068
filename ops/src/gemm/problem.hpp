#pragma once

#include <vector>

#include <weft/gemm.hpp>
#include <weft/tiled_matmul.hpp>

namespace weft::detail {

/// d[i][j] = epilogues[i][j](the sum over l of a[i][l] b[l][j]).
///
/// Several weights are one problem: a row of b and d tiles forward, several k tiles for dx, and a column of a
/// and d tiles for the weight gradients. Tiles that lie side by side in memory are merged into one GEMM.
/// Activation epilogues need 1 x 1 grids, and a_row_sums a single k tile.
struct GemmProblem {
    TileGrid a{};
    TileGrid b{};
    TileGrid d{};
    std::vector<std::vector<Epilogue>>
        epilogues{};  ///< One per tile of d; or none at all, for plain products.
    bool accumulate = false;
    GemmPolicy policy{};
    const char* output_name = "d";  ///< What error messages call d.
    /// For FP8 operands, which have one tile of a. There is a scale for each tile of b, or none at all.
    TensorView a_scale{};
    std::vector<TensorView> b_scales{};

    /// A problem of one tile.
    static GemmProblem dense(const TensorView& a, const TensorView& b, const TensorView& d,
                             const Epilogue& epilogue = {}, bool accumulate = false,
                             const GemmPolicy& policy = {});
};

}  // namespace weft::detail

#pragma once

// What a launch tells its kernel. A plan fills in all but the addresses once.

#include <array>
#include <cstdint>

#include "gemm/sm90/flag_params.hpp"
#include "gemm/sm90/tile_order.hpp"
#include "gemm/sm90/tile_source.hpp"
#include "kernels/activation/epilogue_matrices.hpp"
#include "kernels/column_sums/bias_gradient_sums.hpp"

namespace weft::detail::sm90 {

/// What an activation's gradient takes from the end of the stages' memory, for the values that forward saved.
constexpr int saved_queue_bytes = 32 * 1024;

struct StageLayout {
    int stages = 0;
    int common_stages =
        0;  ///< As many, or one less: the common operand then leaves the last stage's room unused.
    int stage_bytes = 0;
    int prefetched_steps = 0;  ///< Those of b that a block brings into L2 while the previous kernel ends.
};

/// A ColumnSum whose matrix passes are_packed_halves().
struct FoldedColumnSum {
    MatrixRef matrix;
    MatrixRef sums;
    std::int64_t rows = 0;
    std::int64_t columns = 0;
};

/// The parts of k whose sums are added up in order: a problem's slices, or the splits of a cluster.
struct Slices {
    int count = 1;                                           ///< None is empty.
    std::array<int, most_cluster_blocks + 1> first_steps{};  ///< Of each, and the end.
    bool are_rounded = false;  ///< To the operands' type, before they are added.
    float zero = -0.0F;  ///< What the total starts from. Minus zero adds nothing, even to the sign of a zero.
};

/// The floats that a block keeps of each panel of its tile, between slices. The sweep's last step overhangs.
constexpr int totals_per_panel = (block_rows + 4) * panel_columns;

/// The depth in k of a step with quantised operands.
constexpr int quantized_step = 128;

/// The inputs that share a scale, or 0 if all do.
constexpr std::int64_t scaled_run(const WeightFormat& format, std::int64_t k) {
    return format.block_in >= k ? 0 : format.block_in;
}

/// The scales of FP8 operands. A step has one for each row of input, and one for each box of weights.
struct TileScales {
    MatrixRef input{};                            ///< f32 [rows, steps]. Its strides may be 0.
    std::array<MatrixRef, most_tiles> weights{};  ///< As the tiles of b in a TileSource, and of one type.
    int block_shift = 0;                          ///< From a column to its row of scales.
    int bytes = 0;                                ///< Of a weight's scale.
    int bytes_per_step = 0;
    bool are_outer = false;  ///< Each row and each column has one for all of k instead.
};

struct PersistentParams {
    WEFT_HOST_DEVICE Activation epilogue_activation() const { return activation; }

    TileSource<most_tiles, most_tiles> source;
    /// The residual, or the d to accumulate into. Its pieces follow each Work's operands through the stages.
    CUtensorMap addend{};
    StageLayout layout;
    TileOrder order;
    /// Counts the items claimed, and is 0 between launches. Without it, cluster c takes items c, c + clusters
    /// and so on.
    std::uint32_t* claims = nullptr;
    Activation activation = Activation::gelu_tanh;
    bool has_addend = false;
    bool streams_output = false;  ///< An activation's, which is too large to stay in L2 for the next GEMM.
    bool has_bias = false;
    bool accumulate = false;  ///< For d and the column sums.
    ActivationMatrices forward{};
    GradientMatrices backward{};
    PartialBiasGradients partials{};
    int column_sum_count = 0;
    std::array<FoldedColumnSum, most_tiles> column_sums{};
    std::array<OutputRow, most_tiles> outputs{};
    FlagParams flags{};
    Slices slices{};
    float* totals = nullptr;  ///< With several slices: [blocks, panels_per_tile, totals_per_panel].
    TileScales scales{};
};

struct SplitParams {
    TileSource<1, 1> source;
    StageLayout layout;
    int pairing = 1;        ///< 2 if blocks with neighbouring panels share their loads of a.
    bool shares_b = false;  ///< They have neighbouring rows instead, and share their loads of b.
    Slices splits{};
    int rows_per_split = 0;  ///< Those of a tile that each split adds up.
    Slices slices{};         ///< Those that a lone block takes in turn.
    bool accumulate = false;
    Activation activation = Activation::gelu_tanh;
    ActivationMatrices forward{};  ///< Null for a linear epilogue.
    OutputRow outputs{};
};

}  // namespace weft::detail::sm90

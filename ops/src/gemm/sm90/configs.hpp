#pragma once

// Which kernels can run a problem, and in which configurations.

#include <array>
#include <vector>

#include "gemm/sm90/kernel_table.hpp"
#include "gemm/sm90/params.hpp"

namespace weft::detail::sm90 {

/// What the rule knows of the GPU.
struct GpuLimits {
    int sms = 0;
    /// By cluster size: how many clusters run at once if each block has an SM to itself.
    std::array<int, most_cluster_blocks + 1> clusters{};
};

struct Config {
    bool splits_k() const { return tile == TileKind::short_split || tile == TileKind::tall_split; }
    bool is_swapped() const { return tile == TileKind::swapped || splits_k(); }
    Axes axes(const GemmProblem& problem) const { return {problem, rows, box_columns}; }
    /// The longest that the common operand of a persistent kernel gets.
    int common_rows(const TileOrder& order) const {
        return is_swapped() ? rows
                            : (order.whole_tiles > 0 ? panels_per_tile : 1) * boxes_per_panel * box_columns;
    }

    TileKind tile = TileKind::wide;
    int rows = block_rows;  ///< Of a tile.
    int box_columns = box_size;
    int splits = 1;
    int pairing = blocks_per_pair;
    bool shares_b = false;   ///< As in SplitParams.
    bool shares_sm = false;  ///< It takes half of each SM, so that the next kernel can start beside it.
    int stage_limit = most_stages;
    int prefetched_steps = 2;  ///< As in StageLayout.
    bool streams_b = false;    ///< As in TileSource.
    double microseconds = 0;   ///< By the cost model.
};

/// The SMs that a launch may use.
int sm_budget(const GemmProblem& problem, const GpuLimits& gpu);

/// How many of the problem's k_slices are not empty. Those come first.
int filled_slices(const GemmProblem& problem);

/// The one matrix that is added to the product, if it can come through the stages; otherwise an absent view.
TensorView staged_addend(const GemmProblem& problem);

EpilogueKind epilogue_kind(const GemmProblem& problem, const Config& config);

/// `common_rows` is the longest that the common operand gets.
StageLayout layout_for(EpilogueKind epilogue, const Config& config, int common_rows);

/// Whether TileKind::scaled can run a problem with block scales.
bool suits_scaled_tiles(const GemmProblem& problem);

/// Every configuration that can run a simplified problem with no empty axis, the fastest by the model first.
std::vector<Config> configs_for(const GemmProblem& problem, const GpuLimits& gpu);

}  // namespace weft::detail::sm90

#pragma once

// A launch of the streaming kernel, for a dense product or a grouped one.

#include <optional>

#include "gemm/sm90/streaming/params.hpp"

namespace weft::detail::sm90 {

/// d = the epilogue of input x weights'.
struct StreamedProduct {
    /// The loop that can multiply these operands, if any can.
    std::optional<StreamingLoop> loop() const;
    int steps() const;

    DType dtype = DType::bf16;  ///< Of the input unless that is FP8, and of the results unless they are f32.
    std::int64_t k = 0;
    Groups groups{};
    GroupedOperand input{};
    /// As in StreamingParams. Each is stored [groups, n, k], where n is the size of its part of `axes.n`.
    std::array<GroupedOperand, most_tiles> weights{};
    int weight_count = 0;
    Axes axes{false, 0};  ///< Only `gated` and `n` count.

    bool accumulate = false;
    ExpertActivation activation{};
    ActivationMatrices forward{};
    OutputRow outputs{};
};

struct StreamingConfig {
    int tile_rows = 0;  ///< One of streaming_heights.
    int splits = 1;
    bool shares_sm = false;  ///< As in Config. Only for a short tile.
};

/// The most tiles of rows that the groups can have.
std::int64_t most_row_tiles(const Groups& groups, int tile_rows);

/// The most of those, and the most panels, that a launch takes.
constexpr std::int64_t largest_grid_side = 65535;

void load_streaming_kernels(const Device& device);

/// For a product that has a loop().
void launch_streaming(const StreamedProduct& product, const StreamingConfig& config, Stream& stream);

}  // namespace weft::detail::sm90

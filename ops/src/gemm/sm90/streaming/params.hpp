#pragma once

// What a launch tells the streaming kernel, which multiplies few rows by quantised or stacked weights.

#include <array>
#include <cstdint>

#include "gemm/sm90/grouped/operands.hpp"
#include "gemm/sm90/params.hpp"
#include "kernels/grouped/epilogue.hpp"

namespace weft::detail::sm90 {

/// How a step of k reaches the tensor cores. Those after `fp8` widen the weights to 16 bits in registers.
enum class StreamingLoop : std::uint8_t {
    half,               ///< 16-bit weights.
    fp8,                ///< The input is FP8 too.
    fp8_weights,        ///< The input has 16 bits, as in those below.
    int4,               ///< The scales have the input's type.
    int4_fine_scales,   ///< They have another, and each is applied as the sum of two 16-bit values.
    int4_short_blocks,  ///< The same with several scales in a step.
    fp4,
};

/// The bytes of one row in one step. A step is 64 elements of 16-bit weights, and 128 of others.
constexpr int weight_step_bytes(StreamingLoop loop) {
    return loop >= StreamingLoop::int4 ? box_row_bytes / 2 : box_row_bytes;
}
constexpr int input_step_boxes(StreamingLoop loop) {
    return loop > StreamingLoop::fp8 ? 2 : 1;
}

/// The heights of a tile. Two blocks with a short one fit on an SM.
constexpr std::array<int, 7> streaming_heights{16, 32, 64, 96, 128, 176, 256};
constexpr int tallest_short_tile = 64;
constexpr int tallest_fp8_tile = 176;  ///< It needs two sets of accumulators.

/// Scales reach the math warps through two windows in shared memory. A slot of a window serves a step, or a
/// quarter of one.
constexpr int window_slots = 8;
constexpr int chunks_per_step = 4;
constexpr int finest_scale_block = quantized_step / chunks_per_step;
constexpr int slots_per_step(StreamingLoop loop) {
    return loop >= StreamingLoop::int4_short_blocks ? chunks_per_step : 1;
}
/// A slot has 8 bytes for each row of weights. Those of a few more rows round up the staging warps' work, and
/// spread the slots over the banks.
constexpr int staged_rows = panel_columns + 4;
constexpr int weight_slot_bytes = 8 * staged_rows;
constexpr int input_slot_bytes(int tile_rows) {
    return 4 * tile_rows + 16;
}
constexpr int window_bytes(StreamingLoop loop, int tile_rows) {
    return loop == StreamingLoop::half
               ? 0
               : window_slots *
                     (weight_slot_bytes + (loop == StreamingLoop::fp8 ? input_slot_bytes(tile_rows) : 0));
}
/// Before the windows lie the addresses of the rows' scales and zero points, and the gathered rows' numbers.
constexpr int row_tables_bytes = 2 * 8 * staged_rows + 4 * most_swapped_rows;

struct StreamedWeight {
    CUtensorMap values{};  ///< (Bytes of a row, rows, groups).
    StackedMatrix scales{};
    StackedMatrix zero_points{};
};

struct StreamingParams {
    CUtensorMap input{};  ///< (Bytes of a row, rows, 1).
    /// Side by side, or else a weight and its gate. Their scales and zero points have equal types and strides
    /// along k.
    std::array<StreamedWeight, most_tiles> weights{};
    WeightFormat format{};
    StreamingLoop loop = StreamingLoop::half;
    GatheredRows gathered{};
    MatrixRef input_scales{};  ///< f32 [rows, steps]. Its strides may be 0.
    Groups groups{};
    Axis n{};
    bool gated = false;
    int tile_rows = 0;
    int scale_columns = 0;

    StageLayout layout{};
    int tables_offset = 0;         ///< In shared memory. They follow the stages.
    bool streams_weights = false;  ///< As TileSource::streams_b.
    int splits = 1;
    std::array<int, most_cluster_blocks + 1> first_steps{};  ///< Of each split, and the end.

    // The epilogue. A bias has a row for each group.

    bool accumulate = false;
    ExpertActivation activation{};
    ActivationMatrices forward{};  ///< Null for a linear epilogue.
    OutputRow outputs{};
};

constexpr int streaming_threads = (math_warpgroups + 1) * warpgroup_size;

/// The kernel for inputs or results of a 16-bit type.
const void* streaming_kernel_for_bf16(bool is_tall);
const void* streaming_kernel_for_f16(bool is_tall);

}  // namespace weft::detail::sm90

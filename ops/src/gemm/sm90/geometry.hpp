#pragma once

// The units in which the Hopper kernels cut up a GEMM.

namespace weft::detail::sm90 {

/// Operands move in square boxes of 16-bit values, and one step of the main loop is one box deep in k.
constexpr int box_size = 64;
constexpr int box_row_bytes = 2 * box_size;
constexpr int box_bytes = box_size * box_row_bytes;

/// A panel is two boxes of b: 128 columns, or for a gated activation 64 of b and the same 64 of the gate.
constexpr int boxes_per_panel = 2;
constexpr int panel_columns = boxes_per_panel * box_size;
constexpr int panel_bytes = boxes_per_panel * box_bytes;

constexpr int warpgroup_size = 128;
constexpr int math_warpgroups = 2;
constexpr int math_warps = math_warpgroups * warpgroup_size / 32;

/// A third warpgroup has one warp to load and these to run epilogues. There is no room for a fourth: it would
/// launch the block with 128 registers a thread, and ptxas then refuses a product 256 wide.
constexpr int epilogue_warps = 3;

/// Each math warpgroup has one box of a block's own operand. The other operand is common to both, and to a
/// pair of blocks. In a wide tile those are a and b; in a swapped tile, b and a.
constexpr int own_bytes = math_warpgroups * box_bytes;
constexpr int blocks_per_pair = 2;

/// A wide tile is this many rows of one or two panels. Epilogues take a panel of that height at a time.
constexpr int block_rows = math_warpgroups * box_size;
constexpr int panels_per_tile = 2;

/// A slim tile is a wide one whose boxes of b have fewer columns.
constexpr int slim_box = 56;
constexpr int slimmer_box = 48;

/// A swapped tile is one panel, and a multiple of this many rows.
constexpr int swapped_row_step = 16;
constexpr int most_swapped_rows = 256;

/// Shared memory for the stages of operands: in a block that has its SM alone, and in one that leaves half of
/// it.
constexpr int whole_sm_stage_bytes = 192 * 1024;
constexpr int half_sm_stage_bytes = 112 * 1024;
constexpr int most_stages = 8;
/// A kernel that claims no tiles may have this many.
constexpr int most_deep_stages = 10;
/// Before them lie the barriers.
constexpr int shared_header_bytes = 1024;

/// Blocks in a cluster, on any GPU that has clusters.
constexpr int most_cluster_blocks = 8;

/// Separately stored tiles along each axis of a GEMM.
constexpr int most_tiles = 4;

/// Steps of a schedule that one launch can run.
constexpr int most_segments = 8;

}  // namespace weft::detail::sm90

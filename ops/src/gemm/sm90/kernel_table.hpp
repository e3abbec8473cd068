#pragma once

// The kernels that exist. The rows are spread over the files of table/, which compile side by side.

#include <cstdint>
#include <vector>

namespace weft::detail::sm90 {

/// A Tile with its Scheduler.
enum class TileKind : std::uint8_t {
    wide,         ///< Persistent.
    slim,         ///< The same with fewer columns, for a gated activation.
    swapped,      ///< Persistent, with 128 to 256 rows. Only an activation gains by it over cuBLASLt.
    short_split,  ///< Swapped, with up to 128 rows and a split k. Two blocks fit on an SM.
    tall_split,   ///< The same with 144 to 256 rows, and one block.
    scaled,       ///< Persistent and wide, for FP8 operands.
    grouped,      ///< Persistent and wide, for a GroupedProduct.
};

constexpr int fewest_persistent_rows = 128;
constexpr int most_short_rows = 128;

/// With a split k, `store` stands for every linear epilogue.
enum class EpilogueKind : std::uint8_t { store, add, activation, activation_gradient, scatter, slice_sum };

struct KernelRow {
    TileKind tile;
    EpilogueKind epilogue;
    const void* for_bf16;
    const void* for_f16;
    int threads;
    int most_shared_bytes;
};

std::vector<KernelRow> activation_kernels();
std::vector<KernelRow> grouped_kernels();
std::vector<KernelRow> scaled_kernels();
std::vector<KernelRow> wide_kernels();
std::vector<KernelRow> slice_kernels();
std::vector<KernelRow> split_kernels();

}  // namespace weft::detail::sm90

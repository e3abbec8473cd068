#pragma once

// The tiles that a block streams through shared memory, and their products with the rows in its registers.

#include <cstdint>

#include "registers.cuh"

namespace llama {

/// One head of some tokens. It is stored in strips of 32 features, each in what wgmma calls the 64-byte
/// swizzle. That also puts the eight rows that ldmatrix reads at once into different banks.
template <int rows, int size>
struct alignas(512) Tile {
    /// The 8 features from `feature` on.
    __device__ __forceinline__ Packet<Bf16, 8>& at(int row, int feature) {
        return strips[feature / 32][row][(feature / 8 ^ row / 2) & 3];
    }

    /// Starts to copy it from global memory. Rows from `count` on become zeros. For the block's `threads`.
    template <int threads>
    __device__ __forceinline__ void fetch(const Bf16* first, std::int64_t stride, int count) {
        static_assert(rows % (threads / 4) == 0);
        const int feature = static_cast<int>(threadIdx.x % 4) * 8;
        unrolled<rows / (threads / 4), size / 32>([&](int i, int strip) {
            const int row = i * (threads / 4) + static_cast<int>(threadIdx.x / 4);
            const Bf16* from = first + (row * static_cast<int>(stride) + feature);
            copy_16_bytes(&at(row, feature) + strip * rows * 4, from + strip * 32, row < count);
        });
    }

    Packet<Bf16, 8> strips[size / 32][rows][4];
};

/// Calls use(i, stage) for each i below `count`, while fetch(i + 1, the other stage) is under way. The caller
/// has started fetch(0, stages[0]). For all threads of the block.
template <class Stage, class Fetch, class Use>
__device__ __forceinline__ void stream_tiles(Stage* stages, int count, const Fetch& fetch, const Use& use) {
    for (int i = 0; i < count; ++i) {
        await_copies();
        __syncthreads();  // All of this stage has arrived, and no warp still uses the other.
        if (i + 1 < count) {
            fetch(i + 1, stages[(i + 1) & 1]);
        }
        use(i, stages[i & 1]);
    }
}

/// Products that each warp computes alone, and at once. Each takes the tile's rows from `first` on.
struct WarpProducts {
    /// dots = the dot product of each row of `left` with each of `count` rows of the tile.
    template <int count, int rows, int size>
    __device__ __forceinline__ static void dot(Sums<count>& dots, Operand<size>& left, Tile<rows, size>& tile,
                                               int first = 0) {
        dots = {};
        unrolled<size / 16, count / 16>([&](int k, int n) {
            const int row = first + 16 * n + lane() % 8 + lane() / 16 * 8;
            multiply_16x16x16<false>(&dots.at[8 * n], &left.at[2 * k], &tile.at(row, 16 * k + (lane() & 8)));
        });
    }

    /// sums += weights times `count` rows of the tile.
    template <int count, int rows, int size>
    __device__ __forceinline__ static void mix(Sums<size>& sums, Operand<count>& weights,
                                               Tile<rows, size>& tile, int first = 0) {
        unrolled<count / 16, size / 16>([&](int k, int n) {
            multiply_16x16x16<true>(&sums.at[8 * n], &weights.at[2 * k],
                                    &tile.at(first + 16 * k + lane() % 16, 16 * n + lane() / 16 * 8));
        });
    }

    template <int later = 0, int columns>
    __device__ __forceinline__ static void await(Sums<columns>& /*sums*/) {}
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// The same on Hopper, where four warps start a product together, and go on while it runs.
struct WarpgroupProducts {
    template <int count, int rows, int size>
    __device__ __forceinline__ static void dot(Sums<count>& dots, Operand<size>& left, Tile<rows, size>& tile,
                                               int first = 0) {
        const std::uint64_t described = describe_strips(tile.strips[0][first], sizeof(tile.strips[0]));
        begin_products();
        unrolled<size / 16>([&](int k) {
            start_product<count, false>(dots.at, &left.at[2 * k], described + k / 2 * rows * 4 + k % 2 * 2,
                                        k > 0);
        });
        commit_products();
    }

    template <int count, int rows, int size>
    __device__ __forceinline__ static void mix(Sums<size>& sums, Operand<count>& weights,
                                               Tile<rows, size>& tile, int first = 0) {
        const std::uint64_t described = describe_strips(tile.strips[0][first], sizeof(tile.strips[0]));
        unrolled<count / 8, 2>([&](int pair, int r) { pin(weights.at[pair][r]); });
        unrolled<size / 2>([&](int i) { pin(sums.at[i]); });
        begin_products();
        unrolled<count / 16>([&](int k) {
            start_product<size, true>(sums.at, &weights.at[2 * k], described + 16 * k * 4, true);
        });
        commit_products();
    }

    /// Waits for the product that writes `sums`, after which `later` others were started.
    template <int later = 0, int columns>
    __device__ __forceinline__ static void await(Sums<columns>& sums) {
        await_products<later>();
        unrolled<columns / 2>([&](int i) { pin(sums.at[i]); });
    }
};

#else
using WarpgroupProducts = WarpProducts;
#endif

}  // namespace llama

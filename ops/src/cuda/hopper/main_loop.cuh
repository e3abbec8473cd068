#pragma once

// The main loop of both kernels: one thread has TMA fill a ring of stages, and warpgroups multiply from it.

#include <array>
#include <cstddef>

#include "cuda/hopper/ptx.cuh"
#include "cuda/hopper/wgmma.cuh"
#include "cuda/packet_access.cuh"

namespace weft::detail::hopper {

/// The box of an operand at `outer` along m or n.
__device__ __forceinline__ Box box_at(const CUtensorMap& operand, bool k_major, int outer, int k) {
    return {&operand, k_major ? k : outer, k_major ? outer : k};
}

/// Stages of operands in shared memory. `Blocks` blocks of a cluster fill each other's, and so move in step.
template <int Stages, int StageBytes, int Blocks>
struct Ring {
    static_assert(StageBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
    static constexpr int stages = Stages;

    /// A thread's place in the ring.
    struct Cursor {
        __device__ __forceinline__ void advance() {
            if (++stage == Stages) {
                stage = 0;
                parity ^= 1U;
            }
        }

        int stage = 0;
        std::uint32_t parity = 0;
    };

    __device__ __forceinline__ void init(int reading_warps, std::uint32_t patience = 0) {
        for (int stage = 0; stage < Stages; ++stage) {
            full[stage].init(1, patience);
            empty[stage].init(reading_warps * Blocks, patience);
        }
    }

    /// Waits for the next stage to be free in all blocks, and calls load(memory, barrier) to start its
    /// copies. `bytes` counts those from other blocks too.
    template <class Load>
    __device__ __forceinline__ void fill(Cursor& at, std::uint32_t bytes, const Load& load) {
        empty[at.stage].wait(at.parity ^ 1U);
        full[at.stage].arrive_expecting(bytes);
        load(memory[at.stage].data(), full[at.stage]);
        at.advance();
    }

    /// A block must not exit while another may still signal its barriers.
    __device__ __forceinline__ void drain(Cursor at) {
        for (int i = 0; i < Stages; ++i, at.advance()) {
            empty[at.stage].wait(at.parity ^ 1U);
        }
    }

    /// Works through `count` stages, at least 1, with a warpgroup. multiply(address, k, add) starts the
    /// products of 16 steps of k, and meanwhile() runs once a stage while the tensor cores are busy.
    template <class Multiply, class Meanwhile>
    __device__ __forceinline__ void consume(Cursor& at, int count, const Multiply& multiply,
                                            const Meanwhile& meanwhile) {
        const auto start_stage = [&](bool add) {
            full[at.stage].wait(at.parity);
            begin_products();
#pragma unroll
            for (int k = 0; k < box_size; k += k_per_instruction) {
                multiply(shared_address(memory.data()) + at.stage * StageBytes, k, add || k > 0);
            }
            commit_products();
        };
        start_stage(false);
#pragma unroll 1
        for (int left = count - 1; left > 0; --left) {
            const int previous = at.stage;
            at.advance();
            start_stage(true);
            wait_for_products<1>();
            release(previous);
            meanwhile();
        }
        wait_for_products<0>();
        release(at.stage);
        at.advance();
    }

    __device__ __forceinline__ void release(int stage) {
        const std::uint32_t lane = threadIdx.x % warp_size;
        if (lane < Blocks) {
            Blocks == 1 ? empty[stage].arrive() : empty[stage].arrive_in_block(lane);
        }
    }

    std::array<std::array<std::byte, StageBytes>, Stages> memory;  // Must start at a multiple of 1024.
    std::array<Barrier, Stages> full;
    std::array<Barrier, Stages> empty;
};

/// The block's dynamic shared memory, which is all that it has, and so starts at a multiple of 1024.
template <class Layout>
__device__ __forceinline__ Layout& shared_memory() {
    extern __shared__ __align__(1024) std::byte dynamic_shared[];
    return *reinterpret_cast<Layout*>(dynamic_shared);
}

}  // namespace weft::detail::hopper

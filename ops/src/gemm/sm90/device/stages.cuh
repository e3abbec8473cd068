#pragma once

// The pipeline stages in shared memory, through which operands reach the tensor cores. One thread has TMA
// fill them, and the math warps read them.

#include <array>
#include <cstddef>

#include "gemm/sm90/device/ptx.cuh"
#include "gemm/sm90/params.hpp"
#include "kernels/support/packet_access.cuh"

namespace weft::detail::sm90 {

/// The blocks of a cluster that fill each other's stages, and so move in step: two, or a block alone.
struct Pairing {
    int blocks;
    int first;      ///< The rank of the first in the cluster.
    int place;      ///< This block's among them.
    bool shares_b;  ///< They have the same columns and share b; otherwise the same rows, and a.
};

struct StageBarriers {
    __device__ __forceinline__ void init(const StageLayout& layout, Pairing pairing, std::uint32_t patience) {
#pragma unroll 1
        for (int stage = 0; stage < layout.stages; ++stage) {
            full[stage].init(1, patience);
            empty[stage].init(math_warps * pairing.blocks, patience);
        }
    }

    std::array<Barrier, most_deep_stages> full;
    std::array<Barrier, most_deep_stages> empty;
};

/// A thread's place in the stages. A stage holds the block's own operand, and then the common one.
class StageCursor {
public:
    /// With a whole warp. The stages start shared_header_bytes after their barriers. The shuffle keeps ptxas
    /// from working the address out anew in every step.
    __device__ __forceinline__ StageCursor(const StageLayout& layout, Pairing pairing,
                                           StageBarriers& barriers)
        : layout_(layout), pairing_(pairing), base_(__shfl_sync(whole_warp, shared_address(&barriers), 0)) {}

    __device__ __forceinline__ Pairing pairing() const { return pairing_; }

    // For the loader.

    /// Waits for the next stage to be free in all blocks of the pairing, and calls load_own(its address,
    /// barrier) and then load_common likewise to start their copies. `bytes` counts those from the other
    /// block too.
    template <class LoadOwn, class LoadCommon>
    __device__ __forceinline__ void fill(std::uint32_t bytes, const LoadOwn& load_own,
                                         const LoadCommon& load_common) {
        const std::uint32_t own = own_address();
        const std::uint32_t common = common_address();
        const BarrierAt done = full(stage_);
        wait_until_empty();
        done.arrive_expecting(bytes);
        load_own(own, done);
        advance();
        if (layout_.common_stages < layout_.stages) {  // Its room is then that of a later step.
            wait_until_empty();
        }
        load_common(common, done);
    }

    /// For a loader that starts the copies itself, and then calls advance(). Waits as fill() does, and
    /// returns the stage's barrier.
    __device__ __forceinline__ BarrierAt await_room() const {
        wait_until_empty();
        return full(stage_);
    }

    /// A block must not exit while another may still signal its barriers.
    __device__ __forceinline__ void drain() {
#pragma unroll 1
        for (int i = 0; i < layout_.stages; ++i, advance()) {
            wait_until_empty();
        }
    }

    // For a math warp.

    __device__ __forceinline__ void wait_until_full() const { full(stage_).wait(parity_); }
    __device__ __forceinline__ std::uint32_t own_address() const {
        return base_ + shared_header_bytes + stage_ * layout_.stage_bytes;
    }
    __device__ __forceinline__ std::uint32_t common_address() const {
        return base_ + shared_header_bytes + own_bytes + common_stage_ * layout_.stage_bytes;
    }

    /// Moves on, and returns the stage that it has left.
    __device__ __forceinline__ int advance() {
        const int left = stage_;
        common_stage_ = common_stage_ + 1 == layout_.common_stages ? 0 : common_stage_ + 1;
        if (++stage_ == layout_.stages) {
            stage_ = 0;
            parity_ ^= 1U;
        }
        return left;
    }

    __device__ __forceinline__ void release(int stage) const {
        const int lane = static_cast<int>(threadIdx.x % warp_size);
        if (lane < pairing_.blocks) {
            empty(stage).arrive_in_block(pairing_.first + lane);
        }
    }

    /// Calls read(the next stage's address), for a stage that holds no operands.
    template <class Read>
    __device__ __forceinline__ void read_stage(const Read& read) {
        wait_until_full();
        read(own_address());
        finish_shared_reads();
        __syncwarp();
        release(advance());
    }

private:
    __device__ __forceinline__ BarrierAt full(std::uint32_t stage) const {
        return {base_ + stage * std::uint32_t{sizeof(Barrier)}};
    }
    __device__ __forceinline__ BarrierAt empty(std::uint32_t stage) const {
        return full(most_deep_stages + stage);
    }
    __device__ __forceinline__ void wait_until_empty() const { empty(stage_).wait(parity_ ^ 1U); }

    const StageLayout& layout_;
    Pairing pairing_;
    std::uint32_t base_;
    int stage_ = 0;
    int common_stage_ = 0;
    std::uint32_t parity_ = 0;
};

}  // namespace weft::detail::sm90

#pragma once

// Hopper's barriers, bulk copies and launch controls. Inline PTX fills in where cuda::ptx has no wrapper, or
// only one with a stronger fence than is needed.

#include <cstdint>

#include <cuda.h>
#include <cuda/ptx>

#include "cuda/fault.cuh"
#include "kernels/support/packet_access.cuh"

namespace weft::detail::sm90 {

namespace ptx = ::cuda::ptx;

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The same place in the shared memory of another block of the cluster.
__device__ __forceinline__ std::uint32_t address_in_block(std::uint32_t address, std::uint32_t block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
}

/// True in one lane of a whole warp, always the same. ptxas knows that it is one, and so does not loop over
/// the lanes to start each copy.
__device__ __forceinline__ bool is_elected() {
    std::uint32_t elected = 0;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
    return elected != 0;
}

/// A Barrier by its address in shared memory, for loops that step through several.
struct BarrierAt {
    __device__ __forceinline__ void arrive_expecting(std::uint32_t bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                     : "memory");
    }

    /// Arrives at this barrier's twin in a block of the cluster. It publishes no writes to that block.
    __device__ __forceinline__ void arrive_in_block(std::uint32_t block) const {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(address, block))
                     : "memory");
    }

    /// Faults after about 20 seconds of waiting, plus its patience. That is counted in ticks seen of the
    /// clock's upper word, so time spent preempted does not count.
    __device__ __forceinline__ void wait(std::uint32_t parity) const {
        constexpr std::uint32_t usual_ticks = 8;
        std::uint32_t ticks = 0;
        while (!try_wait(parity)) {
            std::uint32_t now = 0;
            asm volatile("mov.u32 %0, %%clock_hi;" : "=r"(now));
            ticks += (now ^ ticks) & 1U;
            if (ticks > usual_ticks && ticks - usual_ticks > patience()) {
                fault();
            }
        }
    }

    __device__ __forceinline__ bool try_wait(std::uint32_t parity) const {
        std::uint32_t ended = 0;
        asm volatile(
            "{ .reg .pred ended; mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2; selp.u32 %0, 1, "
            "0, ended; }"
            : "=r"(ended)
            : "r"(address), "r"(parity)
            : "memory");
        return ended != 0;
    }

    __device__ __forceinline__ std::uint32_t patience() const {
        std::uint32_t ticks = 0;
        asm volatile("ld.volatile.shared.u32 %0, [%1 + 8];" : "=r"(ticks) : "r"(address));
        return ticks;
    }

    std::uint32_t address;
};

/// A barrier in shared memory. A phase ends when all arrivals, and all bytes expected, have come. Phases are
/// named by their parity, and a new barrier counts as having ended one of parity 1.
class Barrier {
public:
    /// `patience` is how many more ticks than usual a wait may take, each of at least 2 seconds.
    __device__ __forceinline__ void init(std::uint32_t arrivals, std::uint32_t patience) {
        ptx::mbarrier_init(&state_, arrivals);
        patience_ = patience;
    }

    /// One arrival for the whole warp, ordered after all its lanes' accesses.
    __device__ __forceinline__ void arrive_as_warp() {
        __syncwarp();
        if (threadIdx.x % 32 == 0) {
            ptx::mbarrier_arrive(&state_);
        }
    }

    /// Stores `value` at `place` in a block of the cluster. That is the one arrival at this barrier's twin
    /// there.
    __device__ __forceinline__ void send_to_block(std::uint32_t block, int4* place, int4 value) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 16;"
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1], {%2, %3, %4, %5}, "
            "[%0];" ::"r"(address_in_block(shared_address(&state_), block)),
            "r"(address_in_block(shared_address(place), block)), "r"(value.x), "r"(value.y), "r"(value.z),
            "r"(value.w)
            : "memory");
    }

    __device__ __forceinline__ bool has_ended(std::uint32_t parity) {
        return ptx::mbarrier_test_wait_parity(&state_, parity);
    }

    __device__ __forceinline__ void wait(std::uint32_t parity) const {
        BarrierAt{shared_address(&state_)}.wait(parity);
    }

private:
    std::uint64_t state_;
    std::uint32_t patience_;
};

/// Makes newly initialised barriers visible to TMA and, after a cluster barrier, to the cluster.
__device__ __forceinline__ void publish_barriers() {
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
}

/// Arrives, and publishes this thread's writes to its block's shared memory. The general form would also wait
/// for global memory, which takes most of a microsecond.
__device__ __forceinline__ void cluster_arrive_with_shared_writes() {
#if CUDA_VERSION >= 12080
    asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                     : "memory");
#else
    asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

__device__ __forceinline__ void cluster_wait() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

/// Arrives without the fence that would publish this thread's writes.
__device__ __forceinline__ void cluster_arrive_relaxed() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

/// A barrier for some of the block's warps, which are always the same ones.
template <int Warps>
__device__ __forceinline__ void sync_warps() {
    asm volatile("bar.sync 1, %0;" ::"n"(Warps * 32) : "memory");
}

/// A box of a matrix in global memory. `dense` is the coordinate along the axis with stride 1.
struct Box {
    const CUtensorMap* matrix;
    std::int32_t dense;
    std::int32_t strided;
};

/// For data that is read once, which should be the first to leave L2; or else for any.
__device__ __forceinline__ std::uint64_t cache_policy(bool is_read_once) {
    std::uint64_t policy = 0;
    if (is_read_once) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    return policy;
}

#define WEFT_LOAD_BOX(FORM, EXTRA, ...)                                                             \
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" FORM \
                 " [%0], [%1, {%2, %3}], [%4]" EXTRA ";" ::"r"(destination),                        \
                 "l"(box.matrix), "r"(box.dense), "r"(box.strided),                                 \
                 "r"(done.address)__VA_OPT__(, ) __VA_ARGS__                                        \
                 : "memory")

/// Copies a box into shared memory, with zeros for what lies outside the matrix.
__device__ __forceinline__ void load_box(std::uint32_t destination, Box box, BarrierAt done) {
    WEFT_LOAD_BOX("", "");
}

__device__ __forceinline__ void load_box(std::uint32_t destination, Box box, BarrierAt done,
                                         std::uint64_t policy) {
    WEFT_LOAD_BOX(".L2::cache_hint", ", %5", "l"(policy));
}

/// To the same place and barrier in block `first` of the cluster and in the next.
__device__ __forceinline__ void load_box_for_pair(std::uint32_t destination, Box box, BarrierAt done,
                                                  int first) {
    WEFT_LOAD_BOX(".multicast::cluster", ", %5", "h"(static_cast<std::uint16_t>(0b11U << first)));
}

__device__ __forceinline__ void load_box_for_pair(std::uint32_t destination, Box box, BarrierAt done,
                                                  int first, std::uint64_t policy) {
    WEFT_LOAD_BOX(".multicast::cluster.L2::cache_hint", ", %5, %6",
                  "h"(static_cast<std::uint16_t>(0b11U << first)), "l"(policy));
}

#undef WEFT_LOAD_BOX

/// Starts copying one packet from global into shared memory, with no register to wait on.
__device__ __forceinline__ void start_copy_if(bool wanted, uint4* destination, const uint4* source) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted cp.async.cg.shared.global [%1], [%2], 16; "
        "}" ::"r"(wanted ? 1 : 0),
        "r"(shared_address(destination)), "l"(source)
        : "memory");
}

/// Closes a batch of this thread's packet copies, which may be empty.
__device__ __forceinline__ void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most the last `Running` batches are unfinished.
template <int Running>
__device__ __forceinline__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Running) : "memory");
}

__device__ __forceinline__ void prefetch_box(Box box) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(box.matrix),
                 "r"(box.dense), "r"(box.strided));
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap* matrix) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(matrix));
}

/// Returns the old value. Orders the thread's earlier accesses before it, and later ones after, for all GPUs.
__device__ __forceinline__ std::uint32_t add_and_publish(std::uint32_t* counter, std::uint32_t amount) {
    std::uint32_t old = 0;
    asm volatile("atom.acq_rel.sys.global.add.u32 %0, [%1], %2;"
                 : "=r"(old)
                 : "l"(counter), "r"(amount)
                 : "memory");
    return old;
}

/// Makes TMA see what this thread has seen of global memory.
__device__ __forceinline__ void fence_before_tma_reads() {
    asm volatile("fence.proxy.async;" ::: "memory");
}

/// Orders this thread's reads of shared memory before TMA's later writes to it.
__device__ __forceinline__ void finish_shared_reads() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Stores four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool Transposed>
__device__ __forceinline__ void store_matrices(std::uint32_t row_address, const std::uint32_t* fragments) {
#define WEFT_STORE_MATRICES(FORM)                                                           \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" FORM                                       \
                 ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),                  \
                 "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3]) \
                 : "memory")
    if constexpr (Transposed) {
        WEFT_STORE_MATRICES(".trans");
    } else {
        WEFT_STORE_MATRICES("");
    }
#undef WEFT_STORE_MATRICES
}

/// The reverse of store_matrices.
__device__ __forceinline__ uint4 load_matrices(std::uint32_t row_address) {
    uint4 fragments{};
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments.x), "=r"(fragments.y), "=r"(fragments.z), "=r"(fragments.w)
                 : "r"(row_address)
                 : "memory");
    return fragments;
}

/// Sets the registers per thread of this warpgroup, which was launched with `AtLaunch`.
template <int Count, int AtLaunch>
__device__ __forceinline__ void set_registers() {
    if constexpr (Count > AtLaunch) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
    }
}

/// Lets the stream's next kernel start its set-up as soon as there is room for it.
__device__ __forceinline__ void allow_next_kernel() {
    asm volatile("griddepcontrol.launch_dependents;");
}

/// Must come before any access to global memory, other than a prefetch.
__device__ __forceinline__ void wait_for_previous_kernel() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

}  // namespace weft::detail::sm90

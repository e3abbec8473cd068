#pragma once

// The one Hopper GEMM kernel, with warp specialisation:
//
//   loader     1 warp     the producer: fills the pipeline stages by TMA
//   math       8 warps    the consumers: run WGMMA, and give their accumulators to the Epilogue
//   epilogue   0 or 3     finish the accumulators of one Work while the math warps multiply the next
//
// An Epilogue has a part for each role: Epilogue::load, Epilogue::Taking and, if it has warps,
// Epilogue::finish.

#include "gemm/sm90/device/main_loop.cuh"
#include "gemm/sm90/device/schedulers.cuh"
#include "gemm/sm90/kernel_table.hpp"

namespace weft::detail::sm90 {

template <class TileType, class MainLoop, template <class> class SchedulerOf, class Epilogue>
struct Kernel {
    using Tile = TileType;
    using Element = typename MainLoop::Element;
    using Scheduler = SchedulerOf<Tile>;
    using Params = typename Scheduler::Params;

    /// Warpgroups start at a multiple of four warps, so without epilogue warps the loader comes last.
    static constexpr bool has_epilogue_warps = Epilogue::registers > 0;
    static constexpr int first_math_warp = has_epilogue_warps ? epilogue_warps + 1 : 0;
    static constexpr int loader_warp = has_epilogue_warps ? epilogue_warps : math_warps;
    static constexpr int threads = (math_warps + 1 + (has_epilogue_warps ? epilogue_warps : 0)) * warp_size;
    static constexpr int blocks_per_sm = Tile::most_sums <= 64 ? 2 : 1;

    /// The math warpgroups get what the Epilogue's leaves.
    static constexpr int registers_at_launch = 168;
    static constexpr int math_registers = (3 * registers_at_launch - Epilogue::registers) / math_warpgroups;

    /// All the block's shared memory, which is dynamic and so starts at a multiple of 1024. An Epilogue that
    /// has none of its own lets a launch give only as much as its StageLayout takes.
    struct Shared {
        StageBarriers barriers;
        typename Scheduler::Shared scheduler;
        alignas(1024) std::array<std::byte, whole_sm_stage_bytes> stages;
        typename Epilogue::Shared epilogue;
    };
    static_assert(offsetof(Shared, barriers) == 0 && offsetof(Shared, stages) == shared_header_bytes &&
                  sizeof(Shared) <= 227 * 1024);

    static __device__ __forceinline__ void run(const Params& params) {
        extern __shared__ __align__(1024) std::byte dynamic_shared[];
        Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
        Scheduler scheduler(params, shared.scheduler);
        // The shuffle tells the compiler that the role is the same across a warp.
        const int warp = __shfl_sync(whole_warp, static_cast<int>(threadIdx.x) / warp_size, 0);
        if (warp == loader_warp) {
            if (is_elected()) {
                scheduler.claim();
                prefetch_map(params.source.a[0].data());
                prefetch_map(params.source.b[0].data());
                if (params.source.axes.gated) {
                    prefetch_map(&params.source.b[0][1]);
                }
            }
        } else if (threadIdx.x == 0) {
            shared.barriers.init(params.layout, scheduler.pairing(), scheduler.patience());
            shared.scheduler.init(scheduler.patience());
            shared.epilogue.init(scheduler.patience());
            publish_barriers();
        }
        __syncthreads();
        cluster_arrive_relaxed();
        cluster_wait();

        StageCursor stages(params.layout, scheduler.pairing(), shared.barriers);
        if (warp >= first_math_warp && warp < first_math_warp + math_warps) {
            if constexpr (has_epilogue_warps) {
                set_registers<math_registers, registers_at_launch>();
            }
            wait_for_previous_kernel();  // It may take longer than a barrier's wait is allowed to.
            multiply(params, shared, scheduler, stages, (warp - first_math_warp) / 4);
            return;
        }
        if constexpr (has_epilogue_warps) {
            set_registers<Epilogue::registers, registers_at_launch>();
            if (warp != loader_warp) {
                wait_for_previous_kernel();
                Epilogue::template finish<Kernel>(params, shared, scheduler);
                return;
            }
        }
        load(params, scheduler, stages);
    }

private:
    static __device__ __forceinline__ void load(const Params& params, Scheduler& scheduler,
                                                StageCursor& stages) {
        if (is_elected()) {
            scheduler.post();
        }
        int prefetched = params.layout.prefetched_steps;
#pragma unroll 1
        while (const Work work = scheduler.next()) {
            // Claiming the next Work and posting it each take this thread about as long as a step. They come
            // a few steps before the end, and a few apart, so that no stage runs empty. The MainLoop must
            // call after_step() from the elected lane after each of the Work's steps, of which there is at
            // least one.
            const int left_at_claim = min(work.steps - 1, 6);
            const int left_at_post = min(work.steps - 1, 3);
            int steps_left = work.steps;
            const auto after_step = [&] {
                if (--steps_left == left_at_claim) {
                    scheduler.claim();
                }
                if (steps_left == left_at_post) {
                    scheduler.post();
                }
            };
            if constexpr (MainLoop::loads_with_warp) {
                MainLoop::load_with_warp(params, work, stages, after_step);
            } else if (is_elected()) {
                const auto await_operands = [&] {
                    wait_for_previous_kernel();
                    scheduler.await_rows(work);
                };
                MainLoop::template load<Tile>(params.source, work, stages, prefetched, await_operands,
                                              after_step);
            }
            prefetched = 0;
            if (is_elected()) {
                Epilogue::template load<Kernel>(params, work, stages);
            }
            __syncwarp();
        }
        // In time for the next kernel's prefetches to follow the last loads. And never before the previous
        // kernel has ended, which bounds how many hold a claim counter at once.
        wait_for_previous_kernel();
        if (scheduler.lets_next_kernel_start()) {
            allow_next_kernel();
        }
        if (is_elected()) {
            scheduler.retire();
            stages.drain();
        }
    }

    static __device__ __forceinline__ void multiply(const Params& params, Shared& shared,
                                                    Scheduler& scheduler, StageCursor& stages,
                                                    int warpgroup) {
        typename Epilogue::template Taking<Kernel> epilogue(params, shared, scheduler);
#pragma unroll 1
        while (const Work work = scheduler.next()) {
            MainLoop::template multiply<Tile>(params, work, warpgroup, stages, epilogue);
            epilogue.after(work);
        }
        epilogue.flush();
    }
};

template <class AnyKernel>
__global__ void __launch_bounds__(AnyKernel::threads, AnyKernel::blocks_per_sm)
    gemm_kernel(const __grid_constant__ typename AnyKernel::Params params) {
    AnyKernel::run(params);
}

/// A row of the table of kernels: one for each 16-bit type.
template <class Tile, template <class> class Scheduler, class Epilogue,
          template <class> class Loop = HalfLoop>
KernelRow kernel_row(TileKind tile, EpilogueKind epilogue) {
    using ForBf16 = Kernel<Tile, Loop<BFloat16>, Scheduler, Epilogue>;
    using ForF16 = Kernel<Tile, Loop<Float16>, Scheduler, Epilogue>;
    return {.tile = tile,
            .epilogue = epilogue,
            .for_bf16 = reinterpret_cast<const void*>(gemm_kernel<ForBf16>),
            .for_f16 = reinterpret_cast<const void*>(gemm_kernel<ForF16>),
            .threads = ForBf16::threads,
            .most_shared_bytes = sizeof(typename ForBf16::Shared)};
}

}  // namespace weft::detail::sm90

#pragma once

// The MainLoop of a wide tile whose operands are both FP8. The loader takes them for 16-bit pairs, so a step
// is 128 deep in k. The tensor cores keep only about 14 bits of a sum. So they add up a short run of k for
// one panel, and a warpgroup adds that to its sums in f32 while the other has the tensor cores. That leaves
// it little time: every instruction in these loops counts.

#include "gemm/sm90/device/main_loop.cuh"
#include "gemm/sm90/device/narrow_wgmma.cuh"
#include "gemm/sm90/scaled/scales.cuh"

namespace weft::detail::sm90 {

/// A math warpgroup's products for one Work.
template <int Panels>
class ScaledProducts {
public:
    __device__ __forceinline__ ScaledProducts(const Work& work, int warpgroup, StageCursor& stages)
        : work_(work), warpgroup_(warpgroup), stages_(stages) {}

    /// Each step is a run.
    template <class Epilogue>
    __device__ __forceinline__ void scale_each_step(const PersistentParams& params, Epilogue& epilogue) {
        constexpr int window = StepScales::window;
        start_first_run<1>();
        StepScales scales(params, work_);
        finish_first_run<1>(epilogue);
        scales.advance();
        scales.load_window(1);
        scale_first_run([&](int panel) { return scales.of(0, panel); });
#pragma unroll 1
        for (int step = 1; step < work_.steps; step += window) {
            scales.advance();
#pragma unroll
            for (int slot = 0; slot < window; ++slot) {
                if (step + slot >= work_.steps) {
                    break;
                }
                add_run<1>([&](int panel) { return scales.of(slot, panel); },
                           [&] {
                               if (slot == 0) {
                                   scales.load_window(step + window);
                               }
                           });
            }
        }
    }

    /// Two steps are a run, which keeps the tensor cores busy. There are at least two.
    template <class Epilogue>
    __device__ __forceinline__ void scale_outside(const PersistentParams& params, Epilogue& epilogue) {
        start_first_run<2>();
        const OuterScales<Panels> scales(params, work_);
        const auto of_rows = [&](int /*panel*/) { return scales.of_rows(); };
        finish_first_run<2>(epilogue);
        scale_first_run(of_rows);
#pragma unroll 1
        for (int left = work_.steps - 2; left >= 2; left -= 2) {
            add_run<2>(of_rows, [] {});
        }
        if (work_.steps % 2 == 1) {
            add_run<1>(of_rows, [] {});
        }
        scales.scale_columns(sums_);
    }

    template <class Epilogue>
    __device__ __forceinline__ void hand_over(Epilogue& epilogue) {
        epilogue.take(sums_, stages_);
    }

private:
    static constexpr int sums_per_panel = panel_columns / 2;

    __device__ __forceinline__ void start_step(float* sums, const StageCursor& stage, int panel,
                                               bool add) const {
        begin_products();
#pragma unroll
        for (int part = 0; part < 4; ++part) {
            start_fp8_product<panel_columns>(sums, stage.own_address() + warpgroup_ * box_bytes,
                                             stage.common_address() + panel * panel_bytes, part,
                                             add || part > 0);
        }
        commit_products();
    }

    /// It goes straight into the sums. That leaves registers for what the epilogue has kept of the Work
    /// before.
    template <int Steps>
    __device__ __forceinline__ void start_first_run() {
        StageCursor stage = stages_;
#pragma unroll
        for (int step = 0; step < Steps; ++step, stage.advance()) {
            stage.wait_until_full();
#pragma unroll
            for (int panel = 0; panel < Panels; ++panel) {
                start_step(&sums_[panel * sums_per_panel], stage, panel, step > 0);
            }
        }
    }

    template <int Steps, class Epilogue>
    __device__ __forceinline__ void finish_first_run(Epilogue& epilogue) {
        epilogue.prepare(work_);
        if constexpr (Steps == 2) {
            wait_for_products<Panels>();
            stages_.release(stages_.advance());
        }
        epilogue.flush();
        wait_for_products<0>();
        stages_.release(stages_.advance());
        pin_sums<Panels * sums_per_panel>(sums_.data());
    }

    template <class ScalesOf>
    __device__ __forceinline__ void scale_first_run(const ScalesOf& scales_of) {
#pragma unroll
        for (int panel = 0; panel < Panels; ++panel) {
            const PanelScales scales = scales_of(panel);
#pragma unroll
            for (int i = 0; i < sums_per_panel; ++i) {
                sums_[panel * sums_per_panel + i] *= scales.of_sum(i);
            }
        }
    }

    /// Calls meanwhile() once, while the tensor cores work.
    template <int Steps, class ScalesOf, class Meanwhile>
    __device__ __forceinline__ void add_run(const ScalesOf& scales_of, const Meanwhile& meanwhile) {
#pragma unroll
        for (int panel = 0; panel < Panels; ++panel) {
            const PanelScales scales = scales_of(panel);
            std::array<float, sums_per_panel> of_run;
            StageCursor stage = stages_;
#pragma unroll
            for (int step = 0; step < Steps; ++step, stage.advance()) {
                if (panel == 0) {
                    stage.wait_until_full();
                }
                start_step(of_run.data(), stage, panel, step > 0);
            }
            if (panel == 0) {
                meanwhile();
            }
            if (Steps == 2 && panel == Panels - 1) {
                wait_for_products<1>();
                stages_.release(stages_.advance());
            }
            wait_for_products<0>();
            if (panel == Panels - 1) {
                stages_.release(stages_.advance());
            }
            pin_sums<sums_per_panel>(of_run.data());
#pragma unroll
            for (int i = 0; i < sums_per_panel; ++i) {
                sums_[panel * sums_per_panel + i] += of_run[i] * scales.of_sum(i);
            }
            pin_sums<sums_per_panel>(&sums_[panel * sums_per_panel]);
        }
    }

    const Work& work_;
    int warpgroup_;
    StageCursor& stages_;
    std::array<float, Panels * sums_per_panel> sums_;
};

/// T is the type of the results.
template <class T>
struct ScaledLoop : HalfLoop<T> {
    template <class Tile, class Epilogue>
    static __device__ __forceinline__ void multiply(const PersistentParams& params, const Work& work,
                                                    int index, StageCursor& stages, Epilogue& epilogue) {
        visit_flag(work.panels == panels_per_tile, [&](auto is_whole) __attribute__((always_inline)) {
            ScaledProducts<decltype(is_whole)::value ? panels_per_tile : 1> products(work, index, stages);
            if (params.scales.are_outer) {
                products.scale_outside(params, epilogue);
            } else {
                products.scale_each_step(params, epilogue);
            }
            products.hand_over(epilogue);
        });
    }
};

}  // namespace weft::detail::sm90

#pragma once

// The main loops for quantised weights. Each math warpgroup multiplies 64 rows of weights by the tile's `Rows`
// rows of input, with k in order. A stage holds the weights and then the input.

#include "gemm/sm90/device/narrow_wgmma.cuh"
#include "gemm/sm90/device/stages.cuh"
#include "gemm/sm90/streaming/scale_windows.cuh"

namespace weft::detail::sm90 {

/// Makes the two warpgroups start their products alternately. In step, both would finish late and then leave the
/// tensor cores idle together.
struct TensorCoreTurns {
    __device__ __forceinline__ void await() const {
        asm volatile("{ .reg .pred first; setp.eq.s32 first, %0, 0; @first bar.sync 3, %1; @!first bar.sync 4, %1; }" ::"r"(warpgroup), "n"(math_warps * warp_size) : "memory");
    }
    __device__ __forceinline__ void pass() const {
        asm volatile("{ .reg .pred first; setp.eq.s32 first, %0, 0; @first bar.arrive 4, %1; @!first bar.arrive 3, %1; }" ::"r"(warpgroup), "n"(math_warps * warp_size) : "memory");
    }

    int warpgroup;
};

/// The tensor cores add up one step. That sum is scaled and added in f32 while the other warpgroup has them.
/// Either a warpgroup's rows share each scale, or each row has one scale, which is applied at the end.
template <int Rows>
__device__ __forceinline__ void multiply_fp8(const StreamingParams& params, int steps, int warpgroup,
                                             StageCursor& stages, const WindowReader& windows,
                                             std::array<float, Rows / 2>& sums) {
    const bool scales_at_end = params.format.block_in == 0;
    const TensorCoreTurns turns{warpgroup};
    uint4 weight_scales{};
    sums = {};
    if (params.takes_turns && warpgroup == 1) {
        turns.pass();
    }
    windows.for_each_step<StreamingLoop::fp8>(steps, [&](SlotAddresses slots, bool /*is_first*/) __attribute__((always_inline)) {
        std::array<float, Rows / 2> of_step;
        const std::uint32_t stage = stages.own_address();
        stages.wait_until_full();
        if (params.takes_turns) turns.await();
        begin_products();
#pragma unroll
        for (int part = 0; part < 4; ++part) {
            start_fp8_product<Rows>(of_step.data(), stage + warpgroup * box_bytes,
                                    stage + own_bytes, part, part > 0);
        }
        commit_products();
        if (params.takes_turns) turns.pass();
        weight_scales = slots.weights(0);
        const float factor = scales_at_end ? 1.0F : __uint_as_float(weight_scales.x);
        const auto* input_scales = static_cast<const float2*>(__cvta_shared_to_generic(slots.of_input));
        const auto scales_of = [&](int i) {
            const float2 scales = input_scales[i];
            return float2{scales.x * factor, scales.y * factor};
        };
        // As many as there are registers for are ready before the products.
        constexpr int early = Rows == tallest_short_tile ? 2 : Rows == tallest_fp8_tile ? 6 : Rows / 8;
        std::array<float2, early> ready;
#pragma unroll
        for (int i = 0; i < early; ++i) {
            ready[i] = scales_of(4 * i);
        }
        pin_sums<2 * early>(&ready[0].x);
        wait_for_products<0>();
        stages.release(stages.advance());
        pin_sums<Rows / 2>(of_step.data());
#pragma unroll
        for (int i = 0; i < Rows / 2; i += 4) {
            const float2 scales = i / 4 < early ? ready[i / 4 % early] : scales_of(i);
            sums[i] += of_step[i] * scales.x;
            sums[i + 1] += of_step[i + 1] * scales.y;
            sums[i + 2] += of_step[i + 2] * scales.x;
            sums[i + 3] += of_step[i + 3] * scales.y;
        }
    });
    if (params.takes_turns && warpgroup == 0) {
        turns.await();
    }
    if (scales_at_end) {
#pragma unroll
        for (int i = 0; i < Rows / 2; ++i) {
            sums[i] *= __uint_as_float(i % 4 < 2 ? weight_scales.x : weight_scales.z);
        }
    }
}

/// Half a step is widened while the tensor cores multiply the half before it.
template <class T, class Widen, int Rows>
__device__ __forceinline__ void multiply_widened(const StreamingParams& params, int steps, StageCursor& stages,
                                                 const WindowReader& windows, std::array<float, Rows / 2>& sums) {
    std::array<std::array<std::uint32_t, 16>, 2> operands;
    int previous = 0;
    windows.for_each_step<Widen::loop>(steps, [&](SlotAddresses slots, bool is_first) __attribute__((always_inline)) {
        uint4 scales = slots.weights(0);
        const std::uint32_t weights = stages.own_address();
        stages.wait_until_full();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
            for (int chunk = 2 * half; chunk < 2 * half + 2; ++chunk) {
                if (chunk > 0 && slots_per_step(Widen::loop) > 1) {
                    scales = slots.weights(chunk);
                }
                Widen::widen(weights, chunk, scales, &operands[half][chunk % 2 * 8]);
            }
            pin_operands<16>(operands[half].data());
            const std::uint32_t input = weights + panel_columns * weight_step_bytes(Widen::loop) + half * params.tile_rows * box_row_bytes;
            begin_products();
#pragma unroll
            for (int part = 0; part < 4; ++part) {
                start_register_product<T, Rows>(sums.data(), &operands[half][4 * part], input,
                                                part * k_per_instruction, !is_first || half > 0 || part > 0);
            }
            commit_products();
            wait_for_products<1>();
            if (half == 0 && !is_first) {
                stages.release(previous);
            }
        }
        previous = stages.advance();
    });
    wait_for_products<0>();
    pin_sums<Rows / 2>(sums.data());
}

}  // namespace weft::detail::sm90

#pragma once

// The main loops for quantised weights. Each math warpgroup multiplies 64 rows of weights by the tile's `Rows`
// rows of input, with k in order. A stage holds the weights and then the input.

#include "gemm/sm90/device/narrow_wgmma.cuh"
#include "gemm/sm90/device/stages.cuh"
#include "gemm/sm90/streaming/scale_windows.cuh"

namespace weft::detail::sm90 {

/// The tensor cores add up one step. That sum is scaled and added in f32 while the other warpgroup has them.
template <int Rows>
__device__ __forceinline__ void multiply_fp8(const StreamingParams& params, int steps, int warpgroup,
                                             StageCursor& stages, WindowReader& windows,
                                             std::array<float, Rows / 2>& sums) {
    sums = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        std::array<float, Rows / 2> of_step;
        stages.wait_until_full();
        begin_products();
#pragma unroll
        for (int part = 0; part < 4; ++part) {
            start_fp8_product<Rows>(of_step.data(), stages.own_address() + warpgroup * box_bytes,
                                    stages.common_address(), part, part > 0);
        }
        commit_products();
        windows.begin_step();
        const uint4 slots = windows.weight_slots(0);
        const float upper = __uint_as_float(slots.x);
        const float lower = __uint_as_float(slots.z);
        const auto* input_scales =
            static_cast<const float2*>(__cvta_shared_to_generic(windows.input_slot(params.tile_rows))) +
            threadIdx.x % 4;
        wait_for_products<0>();
        stages.release(stages.advance());
        pin_sums<Rows / 2>(of_step.data());
#pragma unroll
        for (int i = 0; i < Rows / 2; i += 4) {
            const float2 scales = input_scales[i];
            sums[i] += of_step[i] * (upper * scales.x);
            sums[i + 1] += of_step[i + 1] * (upper * scales.y);
            sums[i + 2] += of_step[i + 2] * (lower * scales.x);
            sums[i + 3] += of_step[i + 3] * (lower * scales.y);
        }
        windows.end_step(1);
    }
}

/// Half a step is widened while the tensor cores multiply the half before it.
template <class T, class Widen, int Rows>
__device__ __forceinline__ void multiply_widened(const StreamingParams& params, int steps, StageCursor& stages,
                                                 WindowReader& windows, std::array<float, Rows / 2>& sums) {
    constexpr int chunks = quantized_step / finest_scale_block;
    const int slots_per_step = params.slots_per_step;
    std::array<std::array<std::uint32_t, 16>, 2> operands;
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        windows.begin_step();
        uint4 slots = windows.weight_slots(0);
        stages.wait_until_full();
        const std::uint32_t weights = stages.own_address();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
            for (int chunk = 2 * half; chunk < 2 * half + 2; ++chunk) {
                if (chunk > 0 && slots_per_step > (chunk == 2 ? 1 : 2)) {
                    slots = windows.weight_slots(chunk * slots_per_step / chunks);
                }
                Widen::widen(weights, chunk, slots, &operands[half][chunk % 2 * 8]);
            }
            pin_operands<16>(operands[half].data());
            const std::uint32_t input = weights + panel_columns * weight_step_bytes(Widen::loop) +
                                        half * params.tile_rows * box_row_bytes;
            begin_products();
#pragma unroll
            for (int part = 0; part < 4; ++part) {
                start_register_product<T, Rows>(sums.data(), &operands[half][4 * part], input,
                                                part * k_per_instruction, step > 0 || half > 0 || part > 0);
            }
            commit_products();
            wait_for_products<1>();
            if (half == 0 && step > 0) {
                stages.release(previous);
            }
        }
        windows.end_step(slots_per_step);
        previous = stages.advance();
    }
    wait_for_products<0>();
    pin_sums<Rows / 2>(sums.data());
}

}  // namespace weft::detail::sm90

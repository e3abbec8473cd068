#pragma once

// The main loops for quantised weights. Each math warpgroup multiplies 64 rows of weights by the tile's
// `Rows` rows of input, with k in order. A stage holds the weights and then the input.

#include "gemm/sm90/device/narrow_wgmma.cuh"
#include "gemm/sm90/device/stages.cuh"
#include "gemm/sm90/streaming/scale_windows.cuh"

namespace weft::detail::sm90 {

/// The tensor cores add up one step. That sum is scaled and added in f32 while the other warpgroup has them.
/// Either a warpgroup's rows share each scale, or each row has one scale, which is applied at the end.
template <int Rows>
__device__ __forceinline__ void multiply_fp8(const StreamingParams& params, int steps, int warpgroup,
                                             StageCursor& stages, const WindowReader& windows,
                                             std::array<float, Rows / 2>& sums) {
    const bool scales_at_end = params.format.block_in == 0;
    uint4 weight_scales{};
    sums = {};
    windows.for_each_step<StreamingLoop::fp8>(
        steps, [&](SlotAddresses slots, bool /*is_first*/) __attribute__((always_inline)) {
            // Reads of shared memory wait behind those of the products, so as many go first as there are
            // registers for.
            constexpr int early = Rows == tallest_short_tile ? 2 : Rows == tallest_fp8_tile ? 5 : Rows / 16;
            std::array<uint4, early> input_scales;
            weight_scales = slots.weights(0);
#pragma unroll
            for (int i = 0; i < early; ++i) {
                input_scales[i] = slots.inputs(i);
            }
            std::array<float, Rows / 2> of_step;
            stages.wait_until_full();
            begin_products();
#pragma unroll
            for (int part = 0; part < 4; ++part) {
                start_fp8_product<Rows>(of_step.data(), stages.own_address() + warpgroup * box_bytes,
                                        stages.common_address(), part, part > 0);
            }
            commit_products();
            const float factor = scales_at_end ? 1.0F : __uint_as_float(weight_scales.x);
            wait_for_products<0>();
            stages.release(stages.advance());
            pin_sums<Rows / 2>(of_step.data());
#pragma unroll
            for (int i = 0; i < Rows / 16; ++i) {
                const auto scales =
                    bits_as<std::array<float, 4>>(i < early ? input_scales[i % early] : slots.inputs(i));
#pragma unroll
                for (int j = 0; j < 8; ++j) {
                    sums[8 * i + j] += of_step[8 * i + j] * (scales[j / 4 * 2 + j % 2] * factor);
                }
            }
        });
    if (scales_at_end) {
#pragma unroll
        for (int i = 0; i < Rows / 2; ++i) {
            sums[i] *= __uint_as_float(i % 4 < 2 ? weight_scales.x : weight_scales.z);
        }
    }
}

/// Half a step is widened while the tensor cores multiply the half before it.
template <class T, class Widen, int Rows>
__device__ __forceinline__ void multiply_widened(const StreamingParams& params, int steps,
                                                 StageCursor& stages, const WindowReader& windows,
                                                 std::array<float, Rows / 2>& sums) {
    // Reads of shared memory wait behind those of the products, so they go first if there are registers for
    // them.
    constexpr int chunks_at_once = Rows == tallest_short_tile || Widen::loop == StreamingLoop::fp8_weights ? 1
                                   : Rows == 32                                                            ? 2
                                                : chunks_per_step;
    std::array<std::array<std::uint32_t, 16>, 2> operands;
    int previous = 0;
    windows.for_each_step<Widen::loop>(steps, [&](SlotAddresses slots,
                                                  bool is_first) __attribute__((always_inline)) {
        uint4 scales = slots.weights(0);
        stages.wait_until_full();
        const std::uint32_t stage = stages.own_address();
        std::array<typename Widen::Stored, chunks_at_once> stored;
#pragma unroll
        for (int chunk = 0; chunk < chunks_per_step; ++chunk) {
            const int half = chunk / 2;
#pragma unroll
            for (int i = 0; i < chunks_at_once && chunk % chunks_at_once == 0; ++i) {
                stored[i] = Widen::read(stage, chunk + i);
            }
            if (chunk > 0 && slots_per_step(Widen::loop) > 1) {
                scales = slots.weights(chunk);
            }
            Widen::widen(stored[chunk % chunks_at_once], 0, scales, &operands[half][chunk % 2 * 8]);
            Widen::widen(stored[chunk % chunks_at_once], 1, scales, &operands[half][chunk % 2 * 8 + 4]);
            if (chunk % 2 == 0) {
                continue;
            }
            pin_operands<16>(operands[half].data());
            const std::uint32_t input = stage + panel_columns * weight_step_bytes(Widen::loop) +
                                        half * params.tile_rows * box_row_bytes;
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

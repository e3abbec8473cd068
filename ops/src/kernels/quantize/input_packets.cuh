#pragma once

// An InputQuantization on packets that a kernel holds in registers. The bits are those of its host loop.
// Both outputs have aligned rows, as a WorkingInput lays them out.

#include <cuda_fp8.h>

#include "kernels/quantize/input_rows.hpp"
#include "kernels/support/packet_access.cuh"

namespace weft::detail {

/// As InputQuantization::largest_bits().
__device__ __forceinline__ std::uint32_t largest_bits_of(const Packet& values) {
    std::uint32_t largest = 0;
#pragma unroll
    for (const float value : values) {
        largest = max(largest, __float_as_uint(value) & 0x7fffffffU);
    }
    return largest;
}

/// The maximum over the 16 lanes that hold a block of 128 features. The whole warp calls it.
__device__ __forceinline__ std::uint32_t largest_in_block(std::uint32_t largest) {
#pragma unroll
    for (int distance = 1; distance < input_block(InputScaling::block) / packet_size; distance *= 2) {
        largest = max(largest, __shfl_xor_sync(whole_warp, largest, distance));
    }
    return largest;
}

/// The scale of each of a thread's packets in turn.
struct PacketScale {
    /// Moves on to packet `index`, from 0, given the largest bits in it and in the token. For a fixed scale,
    /// those in the thread's packets do. The whole warp calls it.
    __device__ __forceinline__ void advance(const InputQuantization& job, int index, std::uint32_t of_packet,
                                            std::uint32_t of_token) {
        const bool has_blocks = input_block(job.scaling) != 0;
        if (index == 0 || has_blocks) {
            const float largest = __uint_as_float(has_blocks ? largest_in_block(of_packet) : of_token);
            scale = job.scale_for(largest);
            reciprocal = __frcp_rn(scale);
            is_moderate = scale >= 0x1p-60F && scale <= 0x1p60F && largest <= 0x1p60F;
        }
    }

    float scale = 0;
    float reciprocal = 0;
    bool is_moderate = false;  ///< Whether quotients and remainders are far from overflow and underflow.
};

/// values / scale in e4m3.
__device__ __forceinline__ uint2 quantize_packet(Packet values, const PacketScale& by) {
    if (by.is_moderate) {
        // One correction gives the rounded quotient. This form of it keeps a zero's sign.
#pragma unroll
        for (float& value : values) {
            const float estimate = __fmul_rn(value, by.reciprocal);
            value = __fmaf_rn(-__fmaf_rn(estimate, by.scale, -value), by.reciprocal, estimate);
        }
    } else {
        // The values rotate past one division, which keeps this rare path short and in registers.
#pragma unroll 1
        for (int i = 0; i < packet_size; ++i) {
            values = {values[1], values[2], values[3], values[4],
                      values[5], values[6], values[7], __fdiv_rn(values[0], by.scale)};
        }
    }
    const auto pair = [&](int i) -> std::uint32_t {
        return __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, __NV_E4M3);
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

/// Writes a packet, and its scale if it is the first to have it.
__device__ __forceinline__ void write_quantized(const InputQuantization& job, PacketPosition at,
                                                const Packet& values, const PacketScale& scale) {
    constexpr std::int64_t block = input_block(InputScaling::block);
    if (input_block(job.scaling) == 0 ? at.column == 0 : at.column % block == 0) {
        job.scales.address<float>(at.row, 0)[at.column / block] = scale.scale;
    }
    const uint2 bytes = quantize_packet(values, scale);
    std::uint8_t* row = job.values.address<std::uint8_t>(at.row, 0);
    if (at.count == packet_size) {
        *reinterpret_cast<uint2*>(row + at.column) = bytes;
        return;
    }
#pragma unroll 1
    for (int i = 0; i < at.count; ++i) {
        row[at.column + i] = static_cast<std::uint8_t>(bits_as<std::uint64_t>(bytes) >> (8 * i));
    }
}

}  // namespace weft::detail

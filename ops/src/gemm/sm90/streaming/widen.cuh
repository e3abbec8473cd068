#pragma once

// Widens quantised weights, as they are stored, into the registers of a product's first operand.
//
// Each of these has:
//   loop                                    the StreamingLoop that it serves
//   prepare(scale, zero point)              what a row's slot of a window holds
//   read(stage, chunk)                      the Stored bits of the 32 elements from 32 * chunk on
//   widen(stored, part, slots, operands)    makes the four registers of one half of those. `slots` has those
//   of
//                                           the thread's two rows.

#include "cuda/packet.cuh"
#include "gemm/sm90/device/stack_copies.cuh"
#include "gemm/sm90/streaming/params.hpp"
#include "kernels/support/packet_access.cuh"

namespace weft::detail::sm90 {

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;

/// The first of a math thread's two rows of weights. The other is 8 below. The math warps are the block's
/// first.
__device__ __forceinline__ std::uint32_t first_weight_row() {
    return threadIdx.x / warp_size * 16 + threadIdx.x % warp_size / 4;
}

__device__ __forceinline__ uint4 read_shared_packet(std::uint32_t address) {
    uint4 words{};
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address));
    return words;
}

/// Rows of 4-bit weights have 64 swizzled bytes. A lane needs one byte of each word.
struct NibbleRows {
    using Stored = std::array<std::array<std::uint32_t, 4>, 2>;

    static __device__ __forceinline__ Stored read(std::uint32_t stage, int chunk) {
        const std::uint32_t row = first_weight_row();
        const std::uint32_t address = stage + row * 64 + (chunk ^ (row / 2 % 4)) * 16;
        return bits_as<Stored>(
            std::array<uint4, 2>{read_shared_packet(address), read_shared_packet(address + 8 * 64)});
    }

    /// Sets each operand to widen(bytes, its row's slot). `bytes` has the lane's byte in the low half of both
    /// its halves, or with `Once` only of the first.
    template <bool Once, class Widen>
    static __device__ __forceinline__ void for_each_byte(const Stored& stored, int part, uint4 slots,
                                                         std::uint32_t* operands, const Widen& widen) {
        const std::uint32_t own_byte = Once ? 0x4440U | threadIdx.x % 4 : 0x4040U | threadIdx.x % 4 * 0x101U;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            operands[i] = widen(__byte_perm(stored[i % 2][2 * part + i / 2], 0, own_byte),
                                i % 2 == 0 ? uint2{slots.x, slots.y} : uint2{slots.z, slots.w});
        }
    }
};

/// Each half keeps one nibble where it lies. In bf16 those bits are a subnormal number, or one of the first
/// normal ones, which continue them. In f16 they become the last bits of 1024. Either way one exact
/// multiply-add gives (the nibble - its zero point) / `unit`, and the product with the scale is rounded once.
template <class T, StreamingLoop Loop>
struct WidenInt4 : NibbleRows {
    static constexpr StreamingLoop loop = Loop;
    static constexpr bool is_bf16 = std::is_same_v<T, BFloat16>;
    static constexpr float unit = is_bf16 ? 64 : 1;

    static __device__ __forceinline__ uint2 prepare(float scale, std::uint32_t zero_point) {
        const float whole = scale * unit;
        const float rest = whole - static_cast<float>(static_cast<T>(whole));
        const float zero = __uint_as_float(0x4b000000U + zero_point) - 0x1p23F;
        return {pack_pair<T>(whole, rest),
                is_bf16 ? pack_pair<T>(zero / -unit, zero / -unit) : pack_pair<T>(-1024 - zero, -64 - zero)};
    }

    static __device__ __forceinline__ void widen(const Stored& stored, int part, uint4 slots,
                                                 std::uint32_t* operands) {
        constexpr std::uint32_t factors =
            is_bf16 ? 0x7d007f00 : 0x2c003c00;  // 2^127 and 2^123, or 1 and 1/16.
        for_each_byte<false>(stored, part, slots, operands, [](std::uint32_t bytes, uint2 slot) {
            std::uint32_t nibbles = 0;
            asm("lop3.b32 %0, %1, 0x00f0000f, %2, 0xea;"
                : "=r"(nibbles)
                : "r"(bytes), "r"(is_bf16 ? 0 : 0x64006400));
            const PairOf<T> values =
                __hfma2(bits_as<PairOf<T>>(nibbles), bits_as<PairOf<T>>(std::uint32_t{factors}),
                        bits_as<PairOf<T>>(slot.y));
            const auto scale = bits_as<PairOf<T>>(slot.x);
            const PairOf<T> rounded{scale.x, scale.x};
            return bits_as<std::uint32_t>(
                Loop == StreamingLoop::int4
                    ? __hmul2(values, rounded)
                    : __hfma2(values, rounded, __hmul2(values, PairOf<T>{scale.y, scale.y})));
        });
    }
};

/// The three bits of an E2M1 magnitude become the last two of the exponent and the first of the mantissa.
/// That is the value, 0.5 included, over a power of two. The scales are powers of two too.
template <class T>
struct WidenFp4 : NibbleRows {
    static constexpr StreamingLoop loop = StreamingLoop::fp4;

    static __device__ __forceinline__ uint2 prepare(float scale, std::uint32_t /*zero_point*/) {
        return {pack_pair<T>(scale, scale), 0};
    }

    static __device__ __forceinline__ void widen(const Stored& stored, int part, uint4 slots,
                                                 std::uint32_t* operands) {
        constexpr bool is_bf16 = std::is_same_v<T, BFloat16>;
        for_each_byte<true>(stored, part, slots, operands, [](std::uint32_t byte, uint2 slot) {
            const std::uint32_t nibbles = byte * 0x1001U;  // In bits 0 to 3 and 16 to 19, among others.
            const std::uint32_t bits = is_bf16 ? (nibbles & 0x000f000fU) * 0x1040U & 0x81c081c0U
                                               : (nibbles << 9 & 0x0e000e00U) | (nibbles << 12 & 0x80008000U);
            const std::uint32_t power = is_bf16 ? 0x7e807e80 : 0x74007400;  // 2^126, or 2^14.
            return bits_as<std::uint32_t>(__hmul2(
                __hmul2(bits_as<PairOf<T>>(bits), bits_as<PairOf<T>>(power)), bits_as<PairOf<T>>(slot.x)));
        });
    }
};

/// It scales in f32, since the scales of FP8 weights are too small for f16. Rows have 128 swizzled bytes.
template <class T>
struct WidenFp8 {
    static constexpr StreamingLoop loop = StreamingLoop::fp8_weights;
    using Stored = std::array<std::uint32_t, 8>;  ///< Two elements in the low half of each.

    static __device__ __forceinline__ Stored read(std::uint32_t stage, int chunk) {
        Stored stored;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const std::uint32_t address = stage + swizzled_place(first_weight_row(), 2 * chunk + i / 4) +
                                          threadIdx.x % 4 * 2 + i % 2 * 8 * box_row_bytes + i / 2 % 2 * 8;
            asm volatile("ld.shared.u16 %0, [%1];" : "=r"(stored[i]) : "r"(address));
        }
        return stored;
    }

    static __device__ __forceinline__ uint2 prepare(float scale, std::uint32_t /*zero_point*/) {
        return {__float_as_uint(scale), 0};
    }

    static __device__ __forceinline__ void widen(const Stored& stored, int part, uint4 slots,
                                                 std::uint32_t* operands) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            std::uint32_t halves = 0;
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
                : "=r"(halves)
                : "h"(static_cast<std::uint16_t>(stored[4 * part + i])));
            const float2 values = unpack_pair<Float16>(halves);
            const float scale = __uint_as_float(i % 2 == 0 ? slots.x : slots.z);
            operands[i] = pack_pair<T>(values.x * scale, values.y * scale);
        }
    }
};

}  // namespace weft::detail::sm90

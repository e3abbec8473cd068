#pragma once

// The tensor cores' products for quantised weights: of FP8 operands, and with one operand in registers. The
// sums lie as start_product() says, and operands in shared memory are dense along k.

#include "gemm/sm90/device/wgmma.cuh"

namespace weft::detail::sm90 {

// ADD and OPERANDS name the operands that follow the COUNT accumulators.
// clang-format off
#define WEFT_FP8_WGMMA(WIDTH, COUNT, ADD, OPERANDS)                                          \
    if constexpr (N == (WIDTH)) {                                                            \
        asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0;"                        \
                     "wgmma.mma_async.sync.aligned.m64n" #WIDTH "k32.f32.e4m3.e4m3"          \
                     " {" WEFT_NAMES_##COUNT "}, " OPERANDS ", add, 1, 1; }"                 \
                     : WEFT_SUMS_##COUNT                                                     \
                     : "r"(add ? 1 : 0), "l"(a), "l"(b));                                    \
    }
#define WEFT_REGISTER_WGMMA_AS(TYPES, WIDTH, COUNT, ADD, OPERANDS)                           \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0;"                            \
                 "wgmma.mma_async.sync.aligned.m64n" #WIDTH "k16.f32" TYPES                  \
                 " {" WEFT_NAMES_##COUNT "}, " OPERANDS ", add, 1, 1, 0; }"                  \
                 : WEFT_SUMS_##COUNT                                                         \
                 : "r"(add ? 1 : 0), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define WEFT_REGISTER_WGMMA(WIDTH, ...)                              \
    if constexpr (N == (WIDTH) && std::is_same_v<T, BFloat16>) {     \
        WEFT_REGISTER_WGMMA_AS(".bf16.bf16", WIDTH, __VA_ARGS__);    \
    } else if constexpr (N == (WIDTH)) {                             \
        WEFT_REGISTER_WGMMA_AS(".f16.f16", WIDTH, __VA_ARGS__);      \
    }
// clang-format on

/// Starts sums [64, N] (+)= a [64, 32] b [32, N] in e4m3, for one of the four parts of the boxes' rows. The
/// tensor cores add these products up in about 14 bits.
template <int N>
__device__ __forceinline__ void start_fp8_product(float* sums, std::uint32_t a_box, std::uint32_t b_box,
                                                  int part, bool add) {
    static_assert(N == 16 || N == 32 || N == 64 || N == 96 || N == 128 || N == 176);
    const std::uint64_t a = describe_operand<true>(a_box, part * k_per_instruction);
    const std::uint64_t b = describe_operand<true>(b_box, part * k_per_instruction);
    WEFT_FP8_WGMMA(16, 8, "%8", "%9, %10")
    WEFT_FP8_WGMMA(32, 16, "%16", "%17, %18")
    WEFT_FP8_WGMMA(64, 32, "%32", "%33, %34")
    WEFT_FP8_WGMMA(96, 48, "%48", "%49, %50")
    WEFT_FP8_WGMMA(128, 64, "%64", "%65, %66")
    WEFT_FP8_WGMMA(176, 88, "%88", "%89, %90")
}

/// As start_product(), with a in four registers that must not change until the product has ended.
///
/// Lane l of warp w holds elements 2 (l % 4) and the next of row 16w + l / 4 in a[0], and of the row 8 below
/// in a[1]. a[2] and a[3] hold those 8 further along k.
template <class T, int N>
__device__ __forceinline__ void start_register_product(float* sums, const std::uint32_t* a,
                                                       std::uint32_t b_box, int k, bool add) {
    static_assert(N == 16 || N == 32 || N == 64 || N == 96 || N == 128 || N == 176 || N == 256);
    const std::uint64_t b = describe_operand<true>(b_box, k);
    WEFT_REGISTER_WGMMA(16, 8, "%8", "{%9, %10, %11, %12}, %13")
    WEFT_REGISTER_WGMMA(32, 16, "%16", "{%17, %18, %19, %20}, %21")
    WEFT_REGISTER_WGMMA(64, 32, "%32", "{%33, %34, %35, %36}, %37")
    WEFT_REGISTER_WGMMA(96, 48, "%48", "{%49, %50, %51, %52}, %53")
    WEFT_REGISTER_WGMMA(128, 64, "%64", "{%65, %66, %67, %68}, %69")
    WEFT_REGISTER_WGMMA(176, 88, "%88", "{%89, %90, %91, %92}, %93")
    WEFT_REGISTER_WGMMA(256, 128, "%128", "{%129, %130, %131, %132}, %133")
}

/// Makes the compiler finish these registers here, and not among the products that read them.
template <int Count>
__device__ __forceinline__ void pin_operands(std::uint32_t* registers) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
        asm volatile("" : "+r"(registers[i])::"memory");
    }
}

}  // namespace weft::detail::sm90

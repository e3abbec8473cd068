#pragma once

// What the kernels that take an access policy share.

#include "cuda/packet.cuh"

namespace weft::detail {

constexpr int warp_size = 32;
constexpr unsigned whole_warp = 0xffffffffU;

/// Calls `visitor(Access{})` with the fastest access that fits.
template <class Visitor>
decltype(auto) visit_access(DType dtype, bool packed_halves, const Visitor& visitor) {
    if (!packed_halves) {
        return visitor(AnyAccess{});
    }
    return dtype == DType::bf16 ? visitor(PackedAccess<BFloat16>{}) : visitor(PackedAccess<Float16>{});
}

/// Calls `visitor` with the flag as a type.
template <class Visitor>
__device__ __forceinline__ void visit_flag(bool flag, const Visitor& visitor) {
    if (flag) {
        visitor(std::true_type{});
    } else {
        visitor(std::false_type{});
    }
}

/// From Hopper on, starts bringing whole aligned packets into L2.
__device__ __forceinline__ void prefetch_packets([[maybe_unused]] const void* first,
                                                 [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

__device__ __forceinline__ void prefetch_line(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ Packet filled_packet(float value) {
    return {value, value, value, value, value, value, value, value};
}

/// Adds up the lanes whose numbers are equal modulo `Stride`, as a tree. Each gets its total.
template <int Stride>
__device__ __forceinline__ void sum_across_lanes(Packet& values) {
#pragma unroll
    for (int distance = Stride; distance < warp_size; distance *= 2) {
#pragma unroll
        for (float& value : values) {
            value += __shfl_xor_sync(whole_warp, value, distance);
        }
    }
}

}  // namespace weft::detail

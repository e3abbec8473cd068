#pragma once

#include "kernels/support/packet_access.cuh"

namespace weft::detail::sm90 {

/// Calls visit(the unsigned type of a scale's bits), for scales of 1, 2 or 4 bytes.
template <class Visit>
__device__ __forceinline__ void visit_scale_bits(int bytes, const Visit& visit) {
    if (bytes == 4) {
        visit(std::uint32_t{});
    } else if (bytes == 2) {
        visit(std::uint16_t{});
    } else {
        visit(std::uint8_t{});
    }
}

/// A scale of any type, from its bits as stored. Other types than f16 are the upper bits of an f32. Only
/// E8M0's 0 is not, and stands for 2^-127.
__device__ __forceinline__ float widen_scale(std::uint32_t bits, DType dtype) {
    const int shift = dtype == DType::u8 ? 23 : dtype == DType::bf16 ? 16 : 0;
    const std::uint32_t least = dtype == DType::u8 ? 0x00400000 : 0;
    const float as_f16 = unpack_pair<Float16>(bits).x;
    return dtype == DType::f16 ? as_f16 : __uint_as_float(max(bits << shift, least));
}

}  // namespace weft::detail::sm90

#pragma once

// Rows of an f32 residual stream, beside 16-bit ones.

#include "cuda/row_chunks.cuh"

namespace weft::detail {

/// Stands for the element type of aligned rows whose sum is f32, while each matrix has a type of its own.
struct Mixed {
    float widest;
};

template <>
struct RowAccess<Mixed> {
    /// Not yet widened, so that nothing waits for its load. A 16-bit packet fills the low half.
    struct Raw {
        PackedAccess<float>::Raw bits;
        DType dtype;
    };

    static __device__ __forceinline__ Raw load(const MatrixRef& matrix, PacketPosition at) {
        const std::int64_t index = at.row * matrix.row_stride + at.column;
        const bool is_f32 = matrix.dtype == DType::f32;
        const auto* address = static_cast<const float4*>(matrix.data) + (is_f32 ? index >> 2 : index >> 3);
        return {{address[0], is_f32 ? address[1] : float4{}}, matrix.dtype};
    }

    static __device__ __forceinline__ Packet widen(const Raw& raw) {
        if (raw.dtype == DType::f32) {
            return PackedAccess<float>::widen(raw.bits);
        }
        const auto halves = bits_as<uint4>(raw.bits.low);
        return raw.dtype == DType::bf16 ? unpack<BFloat16>(halves) : unpack<Float16>(halves);
    }

    static __device__ __forceinline__ Raw narrow(const Packet& values) {
        return {PackedAccess<float>::narrow(values), DType::f32};
    }

    static __device__ __forceinline__ void store(const MatrixRef& matrix, PacketPosition at,
                                                 const Packet& values) {
        visit_compute_type(matrix.dtype,
                           [&](auto type) { PackedAccess<decltype(type)>::store(matrix, at, values); });
    }

    /// For the f32 sum.
    static __device__ __forceinline__ void store_rounded(const MatrixRef& matrix, PacketPosition at,
                                                         const Raw& raw) {
        *PackedAccess<float>::address(matrix, at) = raw.bits;
    }

    static __device__ __forceinline__ Packet read_vector(const MatrixRef& vector, PacketPosition at) {
        return widen(load(vector, {0, at.column, packet_size}));
    }
};

}  // namespace weft::detail

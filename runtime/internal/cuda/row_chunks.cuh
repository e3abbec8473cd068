#pragma once

// What all kernels that norm rows have in common.
//
// A row is cut into chunks, each with a packet for every lane of a warp. A sum along it runs through each
// packet, then over each chunk as a tree, then through every 32nd chunk, and over those 32 sums as a tree.
// That order depends on the width alone, so ranks get the same bits whatever their kernels.

#include <cstdint>
#include <initializer_list>

#include "cuda/packet.cuh"
#include "row_norm.hpp"

namespace weft::detail {

constexpr int chunk_packets = 32;
static_assert(chunk_columns == chunk_packets * packet_size);

/// Stands for the element type of rows that may have any type, strides and width.
struct Streamed {};

/// Whether all that are present have aligned rows.
inline bool are_aligned(std::initializer_list<MatrixRef> matrices) {
    bool aligned = true;
    for (const MatrixRef& matrix : matrices) {
        aligned = aligned && (!matrix || matrix.aligned_rows);
    }
    return aligned;
}

/// Calls `visitor(T{})` with the element type if rows are aligned whole packets, and otherwise with Streamed.
template <class Visitor>
auto visit_packet_type(DType dtype, std::int64_t columns, bool aligned, const Visitor& visitor) {
    if (!aligned || columns % packet_size != 0) {
        return visitor(Streamed{});
    }
    return dtype == DType::bf16 ? visitor(BFloat16{})
                                : (dtype == DType::f16 ? visitor(Float16{}) : visitor(float{}));
}

/// Reaches packets of matrices of T, and of vectors that may instead be f32.
template <class T>
struct RowAccess : PackedAccess<T> {
    static __device__ __forceinline__ void store_rounded(const MatrixRef& matrix, PacketPosition at,
                                                         const typename PackedAccess<T>::Raw& raw) {
        *PackedAccess<T>::address(matrix, at) = raw;
    }

    static __device__ __forceinline__ Packet read_vector(const MatrixRef& vector, PacketPosition at) {
        if (!is_half<T> || vector.dtype == DType::f32) {
            return read_floats(static_cast<const float*>(vector.data) + at.column);
        }
        return PackedAccess<T>::widen(PackedAccess<T>::load(vector, {0, at.column, packet_size}));
    }
};

template <>
struct RowAccess<Streamed> : AnyAccess {
    static __device__ __forceinline__ Packet read_vector(const MatrixRef& vector, PacketPosition at) {
        return load_packet(vector, at);
    }
};

__device__ __forceinline__ int chunk_lane() {
    return static_cast<int>(threadIdx.x % chunk_packets);
}

/// Over each run of `lanes`, a power of two.
__device__ __forceinline__ float sum_over_lanes(float value, int lanes = chunk_packets) {
#pragma unroll
    for (int distance = 1; distance < chunk_packets; distance *= 2) {
        const float other = __shfl_xor_sync(0xffffffffU, value, distance);
        value = distance < lanes ? __fadd_rn(value, other) : value;
    }
    return value;
}

__device__ __forceinline__ float sum_of(const Packet& values) {
    float sum = 0;
#pragma unroll
    for (const float value : values) {
        sum += value;
    }
    return sum;
}

/// The sum of the products of two packets.
__device__ __forceinline__ float dot(const Packet& first, const Packet& second) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < packet_size; ++i) {
        sum = fmaf(first[i], second[i], sum);
    }
    return sum;
}

/// Values past the end of the row stay 0.
__device__ __forceinline__ Packet centered(Packet values, float mean, PacketPosition at) {
#pragma unroll
    for (int i = 0; i < packet_size; ++i) {
        values[i] = i < at.count ? values[i] - mean : 0.0F;
    }
    return values;
}

__device__ __forceinline__ Packet normed_packet(const NormRef& norm, const RowStatistics& statistics,
                                                Packet values, const Packet& weights, const Packet& biases) {
#pragma unroll
    for (int i = 0; i < packet_size; ++i) {
        values[i] = statistics.normed(values[i], norm.factor(weights[i]), biases[i]);
    }
    return values;
}

}  // namespace weft::detail

#pragma once

// CombineRows at the speed of memory, for matrices that all have one type and aligned rows.

#include "cuda/packet.cuh"
#include "kernels/routing/combine.hpp"

namespace weft::detail {

inline bool is_packed(const CombineRows& job) {
    bool fits = job.width % packet_size == 0;
    for (const MatrixRef& matrix : {job.routed, job.shared, job.of_block, job.residual, job.sums}) {
        fits = fits && (!matrix || (matrix.aligned_rows && matrix.dtype == job.sums.dtype));
    }
    return fits;
}

/// Gives the bits of CombineRows. A thread has the loads of `Batch` slots and of the other terms in flight at
/// once.
template <class T, int Batch>
struct PackedCombine : CombineRows {
    using Access = PackedAccess<T>;

    struct Term {
        __device__ __forceinline__ void load(bool wanted, const MatrixRef& matrix, std::int64_t row,
                                             std::int64_t column) {
            is_present = wanted;
            if (wanted) {
                raw = Access::load(matrix, {row, column, packet_size});
            }
        }

        __device__ __forceinline__ void add_to(Packet& sum, float factor = 1) const {
            if (is_present) {
                const Packet values = Access::widen(raw);
#pragma unroll
                for (int i = 0; i < packet_size; ++i) {
                    sum[i] = fmaf(factor, values[i], sum[i]);
                }
            }
        }

        typename Access::Raw raw{};
        bool is_present = false;
    };

    __device__ __forceinline__ void operator()(std::int64_t item) const {
        const auto [token, column, length] = position(item);
        Term of_shared;
        Term of_own_block;
        Term of_residual;
        of_shared.load(static_cast<bool>(shared), shared, token, column);
        of_own_block.load(of_block && is_in_block(token), of_block, token - block.begin, column);
        of_residual.load(static_cast<bool>(residual), residual, token, column);
        const float shared_factor = weight(shared_weights, token, 0);

        Packet sum{};
        const auto slots = static_cast<int>(top_k);
#pragma unroll 1
        for (int first = 0; first < slots; first += Batch) {
            std::int32_t found[Batch];
            float factors[Batch];
            Term terms[Batch];
#pragma unroll
            for (int i = 0; i < Batch; ++i) {
                found[i] = first + i < slots ? rows[token][first + i] : -1;
                factors[i] = first + i < slots ? weight(weights, token, first + i) : 0.0F;
            }
#pragma unroll
            for (int i = 0; i < Batch; ++i) {
                terms[i].load(found[i] >= 0, routed, found[i], column);
            }
#pragma unroll
            for (int i = 0; i < Batch; ++i) {
                terms[i].add_to(sum, factors[i]);
            }
        }
        of_shared.add_to(sum, shared_factor);
        of_own_block.add_to(sum);
        of_residual.add_to(sum);
        Access::store(sums, {token, column, length}, sum);
    }
};

}  // namespace weft::detail

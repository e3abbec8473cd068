#pragma once

// A router's logits for few tokens. A GEMM's tiles would leave a few SMs to walk all features in turn. Here a
// block has a tile of 4 x 4 and shares out the features, so its loads are in flight at once.

#include <algorithm>

#include "cuda/launch.cuh"
#include "kernels/support/packet_access.cuh"

namespace weft::detail {

struct FewLogits {
    static constexpr int side = 4;
    static constexpr int most_threads = 512;

    dim3 grid() const { return {static_cast<unsigned>(ceil_div(tokens, side) * ceil_div(experts, side))}; }
    /// This fixes the order of the sums.
    dim3 block() const {
        const std::int64_t warps = ceil_div(features, warp_size * packet_size);
        return {static_cast<unsigned>(std::clamp<std::int64_t>(warps * warp_size, warp_size, most_threads))};
    }

    MatrixRef x{};       ///< [tokens, features]
    MatrixRef weight{};  ///< [experts, features]
    MatrixRef bias{};    ///< Optional.
    MatrixRef logits{};  ///< f32 [tokens, experts]
    int tokens = 0;
    int experts = 0;
    std::int64_t features = 0;
};

/// Adds each of a tile's 16 sums over the warp. Lanes 2 i and 2 i + 1 get the total of sum i: each step
/// trades half of what a lane has left.
template <std::size_t Count>
__device__ __forceinline__ float spread_totals(const std::array<float, Count>& sums) {
    if constexpr (Count == 1) {
        return sums[0] + __shfl_xor_sync(whole_warp, sums[0], 1);
    } else {
        const bool is_upper = (threadIdx.x & Count) != 0;
        std::array<float, Count / 2> kept;
#pragma unroll
        for (std::size_t i = 0; i < Count / 2; ++i) {
            const float lower = sums[i];
            const float upper = sums[i + Count / 2];
            kept[i] =
                (is_upper ? upper : lower) + __shfl_xor_sync(whole_warp, is_upper ? lower : upper, Count);
        }
        return spread_totals(kept);
    }
}

/// Gives the same bits with any access. A tile that passes the edge repeats the last row.
template <class TokenAccess, class WeightAccess>
__global__ void __launch_bounds__(FewLogits::most_threads)
    few_logits_kernel(const __grid_constant__ FewLogits job) {
    constexpr int side = FewLogits::side;
    __shared__ float totals[FewLogits::most_threads / warp_size][side * side];
    const auto thread = static_cast<int>(threadIdx.x);
    const int first_token = static_cast<int>(blockIdx.x) / ceil_div(job.experts, side) * side;
    const int first_expert = static_cast<int>(blockIdx.x) % ceil_div(job.experts, side) * side;
    const PacketGrid packets{0, job.features};
    await_previous_kernel();

    std::array<float, side * side> sums{};
#pragma unroll 1
    for (std::int64_t column = thread * packet_size; column < job.features;
         column += blockDim.x * packet_size) {
        typename TokenAccess::Raw tokens[side];
        typename WeightAccess::Raw weights[side];
#pragma unroll
        for (int i = 0; i < side; ++i) {
            weights[i] =
                WeightAccess::load(job.weight, packets.at(min(first_expert + i, job.experts - 1), column));
            tokens[i] = TokenAccess::load(job.x, packets.at(min(first_token + i, job.tokens - 1), column));
        }
#pragma unroll
        for (int place = 0; place < side * side; ++place) {
            const Packet x = TokenAccess::widen(tokens[place / side]);
            const Packet weight = WeightAccess::widen(weights[place % side]);
#pragma unroll
            for (int i = 0; i < packet_size; ++i) {
                sums[place] = fmaf(x[i], weight[i], sums[place]);
            }
        }
    }
    const float total = spread_totals(sums);
    if (thread % 2 == 0) {
        totals[thread / warp_size][thread % warp_size / 2] = total;
    }
    __syncthreads();

    const int token = first_token + thread / side;
    const int expert = first_expert + thread % side;
    if (thread < side * side && token < job.tokens && expert < job.experts) {
        float logit = 0;
        for (unsigned warp = 0; warp < blockDim.x / warp_size; ++warp) {
            logit += totals[warp][thread];
        }
        *job.logits.address<float>(token, expert) = logit + (job.bias ? job.bias.get(0, expert) : 0.0F);
    }
}

using FewLogitsKernel = void (*)(FewLogits);

/// The weight has the type of x, or f32.
template <class T>
FewLogitsKernel packed_logits_kernel(DType weight) {
    return weight == DType::f32 ? few_logits_kernel<PackedAccess<T>, PackedAccess<float>>
                                : few_logits_kernel<PackedAccess<T>, PackedAccess<T>>;
}

inline FewLogitsKernel kernel_for(const FewLogits& job) {
    if (!job.x.aligned_rows || !job.weight.aligned_rows || job.features % packet_size != 0) {
        return few_logits_kernel<AnyAccess, AnyAccess>;
    }
    if (job.x.dtype == DType::f32) {
        return packed_logits_kernel<float>(DType::f32);
    }
    return job.x.dtype == DType::bf16 ? packed_logits_kernel<BFloat16>(job.weight.dtype)
                                      : packed_logits_kernel<Float16>(job.weight.dtype);
}

inline cudaError_t load_few_logits_kernels() {
    return load_kernels(few_logits_kernel<AnyAccess, AnyAccess>, packed_logits_kernel<float>(DType::f32),
                        packed_logits_kernel<BFloat16>(DType::bf16),
                        packed_logits_kernel<BFloat16>(DType::f32), packed_logits_kernel<Float16>(DType::f16),
                        packed_logits_kernel<Float16>(DType::f32));
}

}  // namespace weft::detail

#pragma once

#include "cuda/launch.cuh"
#include "kernels/support/packet_access.cuh"

namespace weft::detail {

/// Joins the values of the block's threads in a fixed order. Only the first thread gets the result.
template <class T, class Join>
__device__ __forceinline__ T join_block(T value, const Join& join) {
    constexpr int block_warps = elementwise_threads / warp_size;
    using Words = std::array<std::uint32_t, sizeof(T) / sizeof(std::uint32_t)>;
#pragma unroll
    for (int distance = 1; distance < warp_size; distance *= 2) {
        auto words = bits_as<Words>(value);
        for (std::uint32_t& word : words) {
            word = __shfl_xor_sync(whole_warp, word, distance);
        }
        join(value, bits_as<T>(words));
    }
    __shared__ Words by_warp[block_warps];
    __syncthreads();  // The last row's may still be read.
    if (threadIdx.x % warp_size == 0) {
        by_warp[threadIdx.x / warp_size] = bits_as<Words>(value);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < block_warps; ++warp) {
            join(value, bits_as<T>(by_warp[warp]));
        }
    }
    return value;
}

}  // namespace weft::detail

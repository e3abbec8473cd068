#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include <cuda_runtime.h>

#include "scalar.hpp"

namespace weft::detail {

constexpr int elementwise_threads = 256;

/// Launches `kernel` with a thread for each of `count` items; past the largest grid, threads take several.
template <class... Parameters, class... Arguments>
cudaError_t launch_over(std::int64_t count, cudaStream_t stream, void (*kernel)(Parameters...),
                        Arguments&&... arguments) {
    cudaLaunchConfig_t config{};
    config.gridDim.x =
        static_cast<unsigned>(std::min<std::int64_t>(ceil_div(count, elementwise_threads), 1 << 30));
    config.gridDim.y = config.gridDim.z = 1;
    config.blockDim = dim3(elementwise_threads);
    config.stream = stream;
    return cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...);
}

/// Calls visit(item) for this thread's items of a launch_over().
template <class Visit>
__device__ __forceinline__ void for_each_item(std::int64_t count, const Visit& visit) {
    const std::int64_t threads = std::int64_t{gridDim.x} * elementwise_threads;
    for (std::int64_t item = std::int64_t{blockIdx.x} * elementwise_threads + threadIdx.x; item < count;
         item += threads) {
        visit(item);
    }
}

/// Makes CUDA load the kernels now instead of at their first launch.
template <class... Kernels>
cudaError_t load_kernels(Kernels... kernels) {
    for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
        cudaFuncAttributes attributes{};
        if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel); status != cudaSuccess) {
            return status;
        }
    }
    return cudaSuccess;
}

}  // namespace weft::detail

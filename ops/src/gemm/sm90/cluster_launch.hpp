#pragma once

#include <array>

#include "cuda/cuda_support.hpp"

namespace weft::detail::sm90 {

/// The launch of a kernel in clusters along x. It may start before the stream's previous kernel has ended.
class ClusterLaunch {
public:
    ClusterLaunch(dim3 grid, int cluster_size, int threads, int shared_bytes, cudaStream_t stream)
        : config_{grid,   dim3(threads),      static_cast<std::size_t>(shared_bytes),
                  stream, attributes_.data(), 2} {
        attributes_[0].id = cudaLaunchAttributeClusterDimension;
        attributes_[0].val.clusterDim = {static_cast<unsigned>(cluster_size), 1, 1};
        attributes_[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes_[1].val.programmaticStreamSerializationAllowed = 1;
    }
    ClusterLaunch(const ClusterLaunch&) = delete;
    ClusterLaunch& operator=(const ClusterLaunch&) = delete;

    const cudaLaunchConfig_t* config() const { return &config_; }

    void run(const void* kernel, void* params, const Device& device) const {
        check_cuda(cudaLaunchKernelExC(&config_, kernel, &params), "the Hopper GEMM", device);
    }

private:
    std::array<cudaLaunchAttribute, 2> attributes_{};
    cudaLaunchConfig_t config_;
};

/// Loads a kernel, and lets it have this much dynamic shared memory.
inline void load_kernel(const void* kernel, int shared_bytes, const Device& device) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
               "loading kernels", device);
}

}  // namespace weft::detail::sm90

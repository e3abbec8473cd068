#include "cuda/memory_pool.hpp"

#include "cuda/cuda_support.hpp"

namespace weft::detail {

MemoryPool::MemoryPool(const Device& device) : gpu_(device.location().index) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {.type = cudaMemLocationTypeDevice, .id = gpu_};
    check_cuda(cudaMemPoolCreate(&pool_, &properties), "cudaMemPoolCreate", device);

    std::uint64_t keep_everything = UINT64_MAX;
    check_cuda(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep_everything),
               "cudaMemPoolSetAttribute", device);
    // A hidden wait on another stream's free could tie compute to communication that is waiting for that
    // compute.
    int hidden_waits = 0;
    check_cuda(cudaMemPoolSetAttribute(pool_, cudaMemPoolReuseAllowInternalDependencies, &hidden_waits),
               "cudaMemPoolSetAttribute", device);
}

MemoryPool::~MemoryPool() {
    if (pool_ != nullptr) {
        const CurrentGpu current(gpu_);
        for (void* data : kept_for_graphs_) {
            cudaFree(data);
        }
        cudaMemPoolDestroy(pool_);
    }
}

cudaError_t MemoryPool::allocate(void** data, std::int64_t bytes, cudaStream_t stream, bool capturing) {
    const cudaError_t status = cudaMallocFromPoolAsync(data, static_cast<std::size_t>(bytes), pool_, stream);
    if (status == cudaSuccess && capturing) {
        const std::lock_guard lock(mutex_);
        made_in_capture_.insert(*data);
    }
    return status;
}

void MemoryPool::deallocate(void* data, cudaStream_t stream, bool capturing) {
    {
        const std::lock_guard lock(mutex_);
        if (made_in_capture_.erase(data) == 0 && capturing) {
            kept_for_graphs_.push_back(data);
            return;
        }
    }
    // Fails only for a graph that never ran or a GPU that has faulted, and there is nothing to free then.
    if (cudaFreeAsync(data, stream) != cudaSuccess) {
        cudaGetLastError();
    }
}

}  // namespace weft::detail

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
    const CurrentGpu current(gpu_);
    for_graphs_.reset();
    if (pool_ != nullptr) {
        cudaMemPoolDestroy(pool_);
    }
}

cudaError_t MemoryPool::allocate(void** data, std::int64_t bytes, cudaStream_t stream, bool capturing) {
    if (!capturing) {
        note_end_of_capture(stream);
    }
    for_graphs_->collect();
    return capturing ? for_graphs_->allocate(data, bytes, pool_, stream)
                     : cudaMallocFromPoolAsync(data, static_cast<std::size_t>(bytes), pool_, stream);
}

void MemoryPool::deallocate(void* data, cudaStream_t stream, bool capturing) {
    // Fails only on a GPU that has faulted, which the next wait reports.
    if (!for_graphs_->keep(data, stream, capturing) && cudaFreeAsync(data, stream) != cudaSuccess) {
        cudaGetLastError();
    }
}

}  // namespace weft::detail

#pragma once

#include <cstdint>
#include <memory>

#include <cuda_runtime_api.h>

#include <weft/device.hpp>

#include "cuda/graph_memory.hpp"

namespace weft::detail {

/// A GPU's stream-ordered memory: a CUDA pool that keeps what is freed, so a warmed-up step asks the system
/// for nothing. What a capture allocates or drops stays valid for its replays.
class MemoryPool {
public:
    explicit MemoryPool(const Device& device);
    MemoryPool(const MemoryPool&) = delete;
    MemoryPool& operator=(const MemoryPool&) = delete;
    ~MemoryPool();

    /// Returns cudaErrorMemoryAllocation when the GPU is full.
    cudaError_t allocate(void** data, std::int64_t bytes, cudaStream_t stream, bool capturing);
    void deallocate(void* data, cudaStream_t stream, bool capturing);
    /// As GraphMemory's.
    void note_end_of_capture(cudaStream_t stream) { for_graphs_->note_end_of_capture(stream); }

    /// Leaves all memory to the end of the process, because freeing it would wait for work that is stuck.
    void abandon() { pool_ = nullptr; }

private:
    int gpu_;
    cudaMemPool_t pool_ = nullptr;
    std::unique_ptr<GraphMemory> for_graphs_ = std::make_unique<GraphMemory>();
};

}  // namespace weft::detail

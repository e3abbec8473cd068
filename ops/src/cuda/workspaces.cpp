#include "cuda/workspaces.hpp"

#include <algorithm>

#include "check.hpp"
#include "cuda/cuda_support.hpp"

namespace weft::detail {

namespace {

void* allocate_block(const Device& device) {
    const CurrentGpu current(device);
    const OutsideCapture outside;
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, Workspaces::bytes);
    if (status == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        Check("gemm", device)
            .fail<OutOfMemory>("{} is out of memory: {} bytes wanted for a workspace", device.location(),
                               Workspaces::bytes);
    }
    check_cuda(status, "cudaMalloc", device);
    device.backend().count_memory(Workspaces::bytes);
    return data;
}

}  // namespace

Workspaces::Workspaces(const Device& device)
    : gpu_(device.location().index), failure_(device.backend().failure()) {}

Workspaces::~Workspaces() {
    if (!failure_->is_set()) {  // cudaFree would wait for work that is stuck.
        const CurrentGpu current(gpu_);
        for (const Block& block : blocks_) {
            cudaFree(block.data);
        }
    }
}

void* Workspaces::of(Stream& stream) {
    const std::shared_ptr<const void> user = stream.backend().lifetime().lock();
    const std::lock_guard lock(mutex_);
    auto block = std::find_if(blocks_.begin(), blocks_.end(),
                              [&](const Block& held) { return held.stream.lock() == user; });
    if (block == blocks_.end()) {
        block = std::find_if(blocks_.begin(), blocks_.end(),
                             [](const Block& held) { return held.stream.expired() && !held.captured; });
    }
    if (block == blocks_.end()) {
        block = blocks_.insert(block, {.data = allocate_block(stream.device()), .stream = {}});
    }
    block->stream = user;
    block->captured = block->captured || stream.backend().is_capturing();
    return block->data;
}

}  // namespace weft::detail

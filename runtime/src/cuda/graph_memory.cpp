#include "cuda/graph_memory.hpp"

#include <algorithm>

#include "cuda/cuda_support.hpp"

namespace weft::detail {
namespace {

bool record_new_event(cudaEvent_t& event, cudaStream_t stream) {
    return cudaEventCreateWithFlags(&event, cudaEventDisableTiming) == cudaSuccess &&
           cudaEventRecord(event, stream) == cudaSuccess;
}

}  // namespace

GraphMemory::~GraphMemory() {
    collect();
    if (side_stream_ != nullptr) {
        cudaStreamDestroy(side_stream_);
    }
}

cudaError_t GraphMemory::find_graph(cudaStream_t stream, GraphLifetime& graph) {
    cudaStreamCaptureStatus capture_status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    cudaError_t status = cudaStreamGetCaptureInfo(stream, &capture_status, &capture);
    if (status == cudaSuccess && side_stream_ == nullptr) {
        status = cudaStreamCreateWithFlags(&side_stream_, cudaStreamNonBlocking);
    }
    if (status == cudaSuccess && !graphs_by_capture_.contains(capture)) {
        const std::shared_ptr<void> token(this, [has_garbage = has_garbage_](void*) { *has_garbage = true; });
        graphs_by_capture_[capture] = token;
        status = tie_to_captured_graph(token, stream);
    }
    graph = graphs_by_capture_[capture];
    return status;
}

cudaError_t GraphMemory::allocate(void** data, std::int64_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
    const OutsideCapture outside;
    const std::lock_guard lock(mutex_);
    GraphLifetime graph;
    cudaError_t status = find_graph(stream, graph);
    if (status != cudaSuccess) {
        return status;
    }
    for (auto& [address, block] : blocks_) {
        // Only a block that this graph alone knows: another may expect to find its contents.
        if (block.is_dropped && block.dropped_on == stream && bytes <= block.bytes &&
            block.bytes <= 2 * bytes && block.graphs.size() == 1 &&
            block.graphs.front().lock() == graph.lock()) {
            block.is_dropped = false;
            *data = address;
            return cudaSuccess;
        }
    }
    status = cudaMallocFromPoolAsync(data, static_cast<std::size_t>(bytes), pool, side_stream_);
    if (status != cudaSuccess) {
        return status;
    }
    blocks_[*data] = {.bytes = bytes, .graphs = {graph}};
    return cudaStreamSynchronize(side_stream_);
}

bool GraphMemory::keep(void* data, cudaStream_t stream, bool capturing) {
    const std::lock_guard lock(mutex_);
    if (!capturing && !blocks_.contains(data)) {
        return false;
    }
    const OutsideCapture outside;
    Block& block = blocks_[data];
    GraphLifetime graph;
    // After an error the block is never marked as dropped, and so leaks.
    if (!capturing) {
        block.is_dropped = record_new_event(block.last_use, stream);
        *has_garbage_ = true;
    } else if (find_graph(stream, graph) == cudaSuccess) {
        if (block.graphs.empty() || block.graphs.back().lock() != graph.lock()) {
            block.graphs.push_back(graph);
            block.lacks_last_use = true;
            ++blocks_lacking_last_use_;
        }
        block.is_dropped = true;
    }
    block.dropped_on = capturing ? stream : nullptr;
    if (!block.is_dropped) {
        cudaGetLastError();
    }
    return true;
}

void GraphMemory::note_end_of_capture(cudaStream_t stream) {
    if (blocks_lacking_last_use_ == 0) {
        return;
    }
    const OutsideCapture outside;
    const std::lock_guard lock(mutex_);
    for (auto& [address, block] : blocks_) {
        if (block.lacks_last_use && block.dropped_on == stream) {
            block.lacks_last_use = false;
            --blocks_lacking_last_use_;
            block.is_dropped = record_new_event(block.last_use, stream);
            if (!block.is_dropped) {
                cudaGetLastError();
            }
            *has_garbage_ = true;
        }
    }
}

void GraphMemory::collect() {
    if (!has_garbage_->exchange(false)) {
        return;
    }
    const OutsideCapture outside;
    const std::lock_guard lock(mutex_);
    std::erase_if(graphs_by_capture_, [](const auto& entry) { return entry.second.expired(); });
    std::erase_if(blocks_, [&](const auto& entry) {
        const Block& block = entry.second;
        if (!block.is_dropped || block.lacks_last_use ||
            !std::ranges::all_of(block.graphs, &GraphLifetime::expired)) {
            return false;
        }
        if (block.last_use != nullptr) {
            if (forget_if_not_ready(cudaEventQuery(block.last_use)) == cudaErrorNotReady) {
                *has_garbage_ = true;
                return false;
            }
            cudaEventDestroy(block.last_use);
        }
        cudaFreeAsync(entry.first, side_stream_);
        return true;
    });
}

}  // namespace weft::detail

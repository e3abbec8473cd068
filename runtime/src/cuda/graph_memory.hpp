#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <cuda_runtime_api.h>

namespace weft::detail {

/// Memory that is allocated or dropped while a stream is being captured. It comes from the ordinary pool, and
/// goes back once both its Buffer and every graph that saw it are gone.
///
/// CUDA's own allocation nodes would do less: a graph that has them cannot be instantiated twice, or replayed
/// while a tensor that it made is alive, and they come between kernels that could otherwise overlap their
/// launches. Thread-safe. The GPU must be current.
class GraphMemory {
public:
    GraphMemory() = default;
    GraphMemory(const GraphMemory&) = delete;
    GraphMemory& operator=(const GraphMemory&) = delete;
    /// Leaves what live graphs use to the end of the process.
    ~GraphMemory();

    /// For a stream that is being captured. Reuses what that stream has dropped in the same capture.
    cudaError_t allocate(void** data, std::int64_t bytes, cudaMemPool_t pool, cudaStream_t stream);
    /// Takes the memory over if a graph may use it, and returns whether it did.
    bool keep(void* data, cudaStream_t stream, bool capturing);
    /// For a stream that is not being captured. What it dropped during a capture may still be in use by work
    /// from before that, and only now can an event mark the end of such work.
    void note_end_of_capture(cudaStream_t stream);
    /// Frees what is no longer needed.
    void collect();

private:
    /// Expires when the graph and its executables are destroyed, and have finished running.
    using GraphLifetime = std::weak_ptr<void>;

    struct Block {
        std::int64_t bytes = 0;  ///< 0 if it was made outside a capture. Such a block is not reused.
        std::vector<GraphLifetime> graphs;
        bool is_dropped = false;
        cudaStream_t dropped_on = nullptr;
        cudaEvent_t last_use = nullptr;  ///< The end of its use outside graphs, if it had any.
        bool lacks_last_use = false;     ///< It is older than the capture that dropped it.
    };

    cudaError_t find_graph(cudaStream_t stream, GraphLifetime& graph);

    std::mutex mutex_;
    std::map<void*, Block> blocks_;
    std::map<unsigned long long, GraphLifetime> graphs_by_capture_;
    std::atomic<int> blocks_lacking_last_use_ = 0;
    cudaStream_t side_stream_ = nullptr;  // Always idle, so what is allocated on it is ready at once.
    /// Set from CUDA's callback, which may outlive this object and may not call CUDA.
    std::shared_ptr<std::atomic<bool>> has_garbage_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace weft::detail

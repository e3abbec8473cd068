#pragma once

// All that the example knows of devices: how to run a kernel of its own, and how to replay a step.

#include <cstdint>
#include <functional>

#include <weft/stream.hpp>
#include <weft/tensor.hpp>

#ifdef __CUDACC__
#include <algorithm>
#include <memory>
#include <string>

#include <weft/cuda_interop.hpp>
#include <weft/error.hpp>
#define ON_ANY_DEVICE __host__ __device__
#else
#define ON_ANY_DEVICE
#endif

namespace llama {

template <class T>
T* data_of(const weft::TensorView& view) {
    return static_cast<T*>(view.data());
}

#ifdef __CUDACC__

inline void check_cuda(cudaError_t status, const char* action) {
    if (status != cudaSuccess) {
        throw weft::DeviceError(std::string(action) + ": " + cudaGetErrorString(status));
    }
}

/// Null for a CPU stream. Otherwise it also makes the stream's GPU current.
inline cudaStream_t gpu_stream(const weft::Stream& stream) {
    if (stream.device().kind() == weft::DeviceKind::cpu) {
        return nullptr;
    }
    check_cuda(cudaSetDevice(stream.device().location().index), "choosing the GPU");
    return weft::cuda_handle(stream);
}

template <class Body>
__global__ void for_each_kernel(std::int64_t count, Body body) {
    const std::int64_t threads = std::int64_t{gridDim.x} * blockDim.x;
    for (std::int64_t item = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < count;
         item += threads) {
        body(item);
    }
}

/// Captures `step` in a CUDA graph, launches that `count` times, and waits.
inline void replay(std::int64_t count, weft::Stream& stream, const std::function<void()>& step) {
    const cudaStream_t handle = gpu_stream(stream);
    cudaGraph_t graph = nullptr;
    check_cuda(cudaStreamBeginCapture(handle, cudaStreamCaptureModeThreadLocal), "starting the capture");
    step();
    check_cuda(cudaStreamEndCapture(handle, &graph), "ending the capture");
    const std::shared_ptr<CUgraph_st> graph_owner(graph, cudaGraphDestroy);

    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiate(&executable, graph, 0), "instantiating the graph");
    const std::shared_ptr<CUgraphExec_st> executable_owner(executable, cudaGraphExecDestroy);
    for (std::int64_t launch = 0; launch < count; ++launch) {
        check_cuda(cudaGraphLaunch(executable, handle), "launching the graph");
    }
    stream.synchronize();
}

#endif

/// Queues body(item) for each item below `count`, in any order.
template <class Body>
void for_each(std::int64_t count, weft::Stream& stream, const Body& body) {
#ifdef __CUDACC__
    if (const cudaStream_t handle = gpu_stream(stream)) {
        constexpr int threads = 256;
        const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(count / threads + 1, 1 << 30));
        const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), 0, handle, nullptr, 0};
        check_cuda(cudaLaunchKernelEx(&config, for_each_kernel<Body>, count, body), "launching a kernel");
        return;
    }
#endif
    stream.enqueue([count, body] {
        for (std::int64_t item = 0; item < count; ++item) {
            body(item);
        }
    });
}

/// Runs `step` `count` times. It must queue the same work each time: a GPU runs it once, which lets Weft
/// choose its plans and grow its staging, and replays it from a graph after that.
inline void repeat(std::int64_t count, [[maybe_unused]] weft::Stream& stream,
                   const std::function<void()>& step) {
#ifdef __CUDACC__
    if (count > 1 && gpu_stream(stream) != nullptr) {
        step();
        stream.synchronize();
        replay(count - 1, stream, step);
        return;
    }
#endif
    for (std::int64_t done = 0; done < count; ++done) {
        step();
    }
}

}  // namespace llama

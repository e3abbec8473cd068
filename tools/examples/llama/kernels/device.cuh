#pragma once

// All that the example knows of devices: how to run a kernel of its own, and how to replay a step.

#include <cstdint>
#include <cstring>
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

/// The upper half of an f32.
struct Bf16 {
    Bf16() = default;
    /// Rounds to the nearest, and to even.
    ON_ANY_DEVICE explicit Bf16(float value) {
#ifdef __CUDA_ARCH__
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        std::uint32_t wide = 0;
        std::memcpy(&wide, &value, sizeof(wide));
        const bool is_nan = (wide & 0x7fffffff) > 0x7f800000;
        bits = static_cast<std::uint16_t>(is_nan ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16);
#endif
    }
    ON_ANY_DEVICE explicit operator float() const {
        const std::uint32_t wide = std::uint32_t{bits} << 16;
        float value = 0;
        std::memcpy(&value, &wide, sizeof(value));
        return value;
    }

    std::uint16_t bits;
};

/// Neighbouring values, which a GPU moves up to 16 bytes at a time.
template <class T, int count>
struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Packet {
    T at[count];
};

/// `first` must be aligned as the packet is.
template <int count, class T>
ON_ANY_DEVICE Packet<T, count>& packet_at(T* first) {
    return *reinterpret_cast<Packet<T, count>*>(first);
}

template <class T>
T* data_of(const weft::TensorView& view) {
    return static_cast<T*>(view.data());
}

ON_ANY_DEVICE constexpr std::int64_t divide_up(std::int64_t total, std::int64_t part) {
    return (total + part - 1) / part;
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

/// Every kernel calls this before it touches global memory. From sm_90 on, a kernel starts while the previous
/// one still runs (programmatic dependent launch), and waits for it here. Weft's own kernels do the same.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

struct Launch {
    dim3 blocks;
    int threads;
    int shared_bytes = 0;
};

template <class... Arguments>
void launch(void (*kernel)(Arguments...), const Launch& size, weft::Stream& stream, Arguments... arguments) {
    if (size.blocks.x == 0) {
        return;
    }
    const cudaStream_t handle = gpu_stream(stream);
    cudaFuncAttributes built{};
    check_cuda(cudaFuncGetAttributes(&built, kernel), "loading a kernel");
    if (size.shared_bytes > built.maxDynamicSharedSizeBytes) {
        check_cuda(
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, size.shared_bytes),
            "reserving shared memory");
    }
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const bool awaits = built.ptxVersion >= 90;
    const cudaLaunchConfig_t config{size.blocks, dim3(size.threads), std::size_t(size.shared_bytes), handle,
                                    &early,      awaits ? 1U : 0U};
    check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

template <class Body>
__global__ void for_each_kernel(std::int64_t count, Body body) {
    await_previous_kernel();
    const std::int64_t threads = std::int64_t{gridDim.x} * blockDim.x;
    for (std::int64_t item = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < count;
         item += threads) {
        body(item);
    }
}

#endif

/// Queues body(item) for each item below `count`, in any order.
template <class Body>
void for_each(std::int64_t count, weft::Stream& stream, const Body& body) {
#ifdef __CUDACC__
    if (stream.device().kind() != weft::DeviceKind::cpu) {
        constexpr int threads = 256;
        const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(divide_up(count, threads), 1 << 30));
        launch(for_each_kernel<Body>, {blocks, threads}, stream, count, body);
        return;
    }
#endif
    stream.enqueue([count, body] {
        for (std::int64_t item = 0; item < count; ++item) {
            body(item);
        }
    });
}

/// A function that queues what `step` queues, which must be the same each time. On a GPU it launches a CUDA
/// graph. Run the step once before, so that Weft has chosen its plans and grown its staging.
inline std::function<void()> replayable([[maybe_unused]] weft::Stream& stream,
                                        const std::function<void()>& step) {
#ifdef __CUDACC__
    if (const cudaStream_t handle = gpu_stream(stream)) {
        cudaGraph_t graph = nullptr;
        check_cuda(cudaStreamBeginCapture(handle, cudaStreamCaptureModeThreadLocal), "starting the capture");
        step();
        check_cuda(cudaStreamEndCapture(handle, &graph), "ending the capture");
        const std::shared_ptr<CUgraph_st> graph_owner(graph, cudaGraphDestroy);

        cudaGraphExec_t executable = nullptr;
        check_cuda(cudaGraphInstantiate(&executable, graph, 0), "instantiating the graph");
        const std::shared_ptr<CUgraphExec_st> owner(executable, cudaGraphExecDestroy);
        check_cuda(cudaGraphUpload(executable, handle), "uploading the graph");
        return [graph_owner, owner, handle] {
            check_cuda(cudaGraphLaunch(owner.get(), handle), "launching the graph");
        };
    }
#endif
    return step;
}

}  // namespace llama

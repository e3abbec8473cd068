#include "cuda/cuda_support.hpp"

#include <tuple>

#include "check.hpp"

namespace weft::detail {

void check_cuda(cudaError_t status, const char* call, const Device& device) {
    if (status != cudaSuccess) {
        cudaGetLastError();  // It is reported here, so later checks of launches must not see it.
        Check(call, device)
            .fail<DeviceError>("{} on {}: {}", cudaGetErrorName(status), device.location(),
                               cudaGetErrorString(status));
    }
}

cudaError_t tie_to_captured_graph(const std::shared_ptr<void>& token, cudaStream_t stream) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaGraph_t graph = nullptr;
    cudaError_t status = cudaStreamGetCaptureInfo(stream, &capture, nullptr, &graph);
    if (status != cudaSuccess || capture != cudaStreamCaptureStatusActive) {
        return status != cudaSuccess ? status : cudaErrorStreamCaptureInvalidated;
    }
    auto held = std::make_unique<std::shared_ptr<void>>(token);
    const cudaHostFn_t drop = [](void* pointer) { delete static_cast<std::shared_ptr<void>*>(pointer); };
    cudaUserObject_t object = nullptr;
    status = cudaUserObjectCreate(&object, held.get(), drop, 1, cudaUserObjectNoDestructorSync);
    if (status != cudaSuccess) {
        return status;
    }
    std::ignore = held.release();
    return cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
}

CurrentGpu::CurrentGpu(int index) noexcept {
    int current = index;
    cudaGetDevice(&current);
    if (current != index) {
        previous_ = current;
    }
    // Even if it is already chosen: on a new thread this is what binds the context, which driver calls need.
    cudaSetDevice(index);
}

CurrentGpu::~CurrentGpu() {
    if (previous_ >= 0) {
        cudaSetDevice(previous_);
    }
}

}  // namespace weft::detail

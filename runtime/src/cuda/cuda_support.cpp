#include "cuda/cuda_support.hpp"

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

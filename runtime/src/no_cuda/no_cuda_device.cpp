#include "backend.hpp"
#include "check.hpp"

namespace weft::detail {

std::shared_ptr<DeviceBackend> make_cuda_device(int index, const DeviceOptions& /*options*/) {
    Check("Device::cuda").fail("there is no GPU {}: Weft was built without CUDA", index);
}

int cuda_device_count() {
    return 0;
}

}  // namespace weft::detail

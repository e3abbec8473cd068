#include <array>

#include <nvtx3/nvToolsExt.h>

#include "span_recorder.hpp"

namespace weft::detail {
namespace {

/// Null unless a profiler is attached.
nvtxDomainHandle_t domain() {
    static const nvtxDomainHandle_t handle = nvtxDomainCreateA("weft");
    return handle;
}

}  // namespace

void push_profiler_range(std::string_view name) noexcept {
    if (domain() == nullptr) {
        return;
    }
    std::array<char, 128> terminated{};
    name.copy(terminated.data(), terminated.size() - 1);
    nvtxEventAttributes_t range{};
    range.version = NVTX_VERSION;
    range.size = sizeof(range);
    range.messageType = NVTX_MESSAGE_TYPE_ASCII;
    range.message.ascii = terminated.data();
    nvtxDomainRangePushEx(domain(), &range);
}

void pop_profiler_range() noexcept {
    if (domain() != nullptr) {
        nvtxDomainRangePop(domain());
    }
}

}  // namespace weft::detail

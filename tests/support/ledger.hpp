#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include <weft/allocator.hpp>

#include "backend.hpp"
#include "support/environment.hpp"

namespace weft::test {

/// The same CPU or GPU, with state of its own that a test may change.
inline Device another_handle(const Device& device) {
    return device.kind() == DeviceKind::cuda ? Device::cuda(device.location().index) : Device::cpu();
}

/// Gives a device an allocator that counts what it has lent.
class Ledger {
public:
    explicit Ledger(const Device& device) {
        set_allocator(device, {.allocate =
                                   [out = out_](std::int64_t bytes, Stream& stream) {
                                       *out += bytes;
                                       return stream.backend().allocate(bytes);
                                   },
                               .deallocate =
                                   [out = out_](void* data, std::int64_t bytes, Stream& stream) {
                                       *out -= bytes;
                                       stream.backend().deallocate(data);
                                   }});
    }

    std::int64_t bytes_out() const { return *out_; }

private:
    std::shared_ptr<std::atomic<std::int64_t>> out_ = std::make_shared<std::atomic<std::int64_t>>(0);
};

}  // namespace weft::test

#include <algorithm>
#include <utility>

#include <weft/device.hpp>
#include <weft/stream.hpp>

#include "backend.hpp"
#include "check.hpp"
#include "deferred_checks.hpp"

namespace weft {

namespace detail {

void FailureSlot::set(std::exception_ptr failure) noexcept {
    const std::lock_guard lock(mutex_);
    if (!is_set()) {
        failure_ = std::move(failure);
        is_set_.store(true, std::memory_order_release);
    }
}

void FailureSlot::throw_if_set() const {
    if (is_set()) {
        std::rethrow_exception(failure_);
    }
}

void FailureSlot::run_unless_set(const std::function<void()>& function) noexcept {
    try {
        if (!is_set()) {
            function();
        }
    } catch (...) {
        set(std::current_exception());
    }
}

void DeviceBackend::count_memory(std::int64_t bytes) {
    const std::lock_guard lock(usage_mutex_);
    usage_.in_use += bytes;
    usage_.peak = std::max(usage_.peak, usage_.in_use);
}

MemoryUsage DeviceBackend::memory_usage() const {
    const std::lock_guard lock(usage_mutex_);
    return usage_;
}

void DeviceBackend::reset_peak_memory() {
    const std::lock_guard lock(usage_mutex_);
    usage_.peak = usage_.in_use;
}

DeferredChecks& DeferredChecks::of(const Device& device) {
    return device.backend().attachment<DeferredChecks>([] { return std::make_shared<DeferredChecks>(); });
}

void DeferredChecks::run(const Device& device) {
    DeferredChecks& deferred = of(device);
    const std::lock_guard lock(deferred.mutex_);
    for (const auto& check : deferred.checks_) {
        device.backend().failure()->run_unless_set(check);
    }
}

void DeferredChecks::add(std::function<void()> check) {
    const std::lock_guard lock(mutex_);
    checks_.push_back(std::move(check));
}

}  // namespace detail

std::string to_string(Location location) {
    return location.kind == DeviceKind::cpu ? "cpu" : fmt::format("cuda:{}", location.index);
}

Device Device::cpu(const DeviceOptions& options) {
    return Device(detail::make_cpu_device(options));
}

Device Device::cuda(int index, const DeviceOptions& options) {
    return Device(detail::make_cuda_device(index, options));
}

int Device::cuda_count() {
    return detail::cuda_device_count();
}

Device::Device(std::shared_ptr<detail::DeviceBackend> backend) : backend_(std::move(backend)) {}

Location Device::location() const {
    return backend_->location();
}

std::string Device::name() const {
    return backend_->name();
}

Stream Device::make_stream() const {
    return make_stream({});
}

Stream Device::make_stream(const StreamOptions& options) const {
    return Stream(backend_->make_stream(options.priority));
}

MemoryUsage Device::memory_usage() const {
    return backend_->memory_usage();
}

void Device::reset_peak_memory() const {
    backend_->reset_peak_memory();
}

std::exception_ptr Device::status() const {
    detail::DeferredChecks::run(*this);
    return backend_->failure()->get();
}

}  // namespace weft

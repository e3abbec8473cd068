#include "support/unsteady_stream.hpp"

#include <chrono>
#include <cstring>
#include <map>
#include <random>
#include <thread>
#include <utility>

#include "backend.hpp"

namespace weft::test {
namespace {

class UnsteadyStream final : public detail::StreamBackend {
public:
    UnsteadyStream(const Device& device, std::uint64_t seed)
        : StreamBackend(device), real_(device.backend().make_stream(Priority::normal)), random_(seed) {}

    std::unique_ptr<detail::EventBackend> record(bool timed) override { return real_->record(timed); }
    void wait(const detail::EventBackend& event) override { real_->wait(event); }
    void enqueue(std::function<void()> function) override { after_pause().enqueue(std::move(function)); }
    void wait_until_idle() override { real_->wait_until_idle(); }
    bool is_capturing() const override { return false; }

    void* allocate(std::int64_t bytes) override {
        void* data = real_->allocate(bytes);
        if (data != nullptr) {
            sizes_[data] = static_cast<std::size_t>(bytes);
            spoil(data);
        }
        return data;
    }

    void deallocate(void* data) noexcept override {
        spoil(data);
        sizes_.erase(data);
        real_->deallocate(data);
    }

    void copy(const TensorView& source, const TensorView& destination) override {
        after_pause().copy(source, destination);
    }

    void transfer(const void* source, void* destination, std::int64_t bytes) override {
        real_->transfer(source, destination, bytes);
    }

    void fill(const TensorView& destination, const Strides& index_strides,
              const detail::FillValues& values) override {
        after_pause().fill(destination, index_strides, values);
    }

    void sum(std::span<const TensorView> terms, const TensorView& total) override {
        after_pause().sum(terms, total);
    }

private:
    StreamBackend& after_pause() {
        if (random_() % 4 == 0) {
            real_->enqueue(
                [pause = std::chrono::microseconds(random_() % 600)] { std::this_thread::sleep_for(pause); });
        }
        return *real_;
    }

    /// All ones are NaN in every floating-point type.
    void spoil(void* data) {
        real_->enqueue([data, bytes = sizes_[data]] { std::memset(data, 0xff, bytes); });
    }

    std::shared_ptr<StreamBackend> real_;
    std::mt19937_64 random_;
    std::map<void*, std::size_t> sizes_;
};

}  // namespace

Stream make_unsteady_stream(const Device& device, std::uint64_t seed) {
    return device.kind() == DeviceKind::cpu ? Stream(std::make_shared<UnsteadyStream>(device, seed))
                                            : device.make_stream();
}

}  // namespace weft::test

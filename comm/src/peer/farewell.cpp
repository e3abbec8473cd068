#include "peer/farewell.hpp"

#include <algorithm>
#include <atomic>
#include <thread>

namespace weft::detail {
namespace {

constexpr std::chrono::milliseconds patience = std::chrono::seconds(5);

std::atomic_ref<std::uint32_t> word_in(const Bytes& part) {
    return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(part.get()));
}

}  // namespace

// New shared memory is all zeros.
Farewell::Farewell(GroupState& group)
    : words_(make_region(group, *make_host_peer_backend(group.roster()), sizeof(std::uint32_t))) {}

bool Farewell::exchange(const Roster& roster) const noexcept {
    if (words_.parts.empty()) {
        return true;
    }
    word_in(words_.parts[roster.rank]).store(1);
    const Clock::time_point start = Clock::now();
    while (!std::ranges::all_of(words_.parts, [](const Bytes& part) { return word_in(part).load() != 0; })) {
        if (has_elapsed(start, std::min(patience, roster.job->timeout()))) {
            return false;
        }
        std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return true;
}

}  // namespace weft::detail

#pragma once

#include <cstdint>
#include <deque>
#include <mutex>

namespace weft::detail {

/// The memory that one CPU stream has freed. Later work on that stream may reuse it at once, so a host that
/// runs ahead of the stream does not pile up allocations.
class HostPool {
public:
    /// Aligned to 256 bytes; null when out of memory.
    void* allocate(std::int64_t bytes);

    /// Keeps `block`, which any HostPool may have allocated.
    void recycle(void* block);

    /// Takes out the oldest block if the pool is over its bounds, or with `all` if it has any; else null.
    void* evict(bool all = false);

    /// Returns an evicted block to the system, once no queued work uses it.
    static void release(void* block);

private:
    std::mutex mutex_;
    std::deque<void*> blocks_;  // Oldest first.
    std::int64_t bytes_ = 0;
};

}  // namespace weft::detail

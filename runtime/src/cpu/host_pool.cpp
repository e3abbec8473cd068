#include "cpu/host_pool.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>

#include "scalar.hpp"

namespace weft::detail {

namespace {

// A block's capacity is stored in front of it, in one unit of alignment.
constexpr std::int64_t alignment = 256;
constexpr std::size_t most_blocks = 64;
constexpr std::int64_t most_bytes = std::int64_t{1} << 30;

std::byte* header_of(void* block) {
    return static_cast<std::byte*>(block) - alignment;
}

std::int64_t capacity_of(void* block) {
    std::int64_t capacity = 0;
    std::memcpy(&capacity, header_of(block), sizeof(capacity));
    return capacity;
}

}  // namespace

void* HostPool::allocate(std::int64_t bytes) {
    if (bytes > INT64_MAX / 2) {
        return nullptr;
    }
    const std::int64_t capacity = ceil_div(bytes, alignment) * alignment;
    {
        const std::lock_guard lock(mutex_);
        const auto fit = std::find_if(blocks_.begin(), blocks_.end(), [&](void* block) {
            return capacity <= capacity_of(block) && capacity_of(block) <= capacity + capacity / 4;
        });
        if (fit != blocks_.end()) {
            void* block = *fit;
            blocks_.erase(fit);
            bytes_ -= capacity_of(block);
            return block;
        }
    }
    auto* header = static_cast<std::byte*>(
        std::aligned_alloc(alignment, static_cast<std::size_t>(alignment + capacity)));
    if (header == nullptr) {
        return nullptr;
    }
    std::memcpy(header, &capacity, sizeof(capacity));
    return header + alignment;
}

void HostPool::recycle(void* block) {
    const std::lock_guard lock(mutex_);
    blocks_.push_back(block);
    bytes_ += capacity_of(block);
}

void* HostPool::evict(bool all) {
    const std::lock_guard lock(mutex_);
    if (blocks_.empty() || (!all && blocks_.size() <= most_blocks && bytes_ <= most_bytes)) {
        return nullptr;
    }
    void* block = blocks_.front();
    blocks_.pop_front();
    bytes_ -= capacity_of(block);
    return block;
}

void HostPool::release(void* block) {
    std::free(header_of(block));
}

}  // namespace weft::detail

#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "backend.hpp"

namespace weft::detail {

/// cuBLASLt's scratch memory: one block per stream, since streams run at once. Blocks last as long as the
/// device, and a destroyed stream's goes to the next new one, unless a graph has captured it. Thread-safe.
class Workspaces {
public:
    static constexpr std::size_t bytes = std::size_t{32} << 20;

    explicit Workspaces(const Device& device);
    Workspaces(const Workspaces&) = delete;
    Workspaces& operator=(const Workspaces&) = delete;
    ~Workspaces();

    /// The first call for a stream may allocate, and so wait for the whole GPU.
    void* of(Stream& stream);

private:
    struct Block {
        void* data = nullptr;
        std::weak_ptr<const void> stream;
        bool captured = false;
    };

    int gpu_;
    std::shared_ptr<FailureSlot> failure_;
    std::mutex mutex_;
    std::vector<Block> blocks_;
};

}  // namespace weft::detail

#pragma once

// Trying plans out without touching the caller's memory.

#include <functional>
#include <vector>

#include "gemm/task.hpp"

namespace weft::detail {

/// A task like the original, on random data in memory of its own. Alignments are kept, and so is the way in
/// which tensors alias or adjoin each other.
struct ScratchTask {
    ScratchTask(GemmTask original, Stream& stream);

    GemmTask task;
    std::vector<Buffer> memory;
};

/// The i below `count` for which the work that run(i) queues is fastest. Waits on the host.
/// The first is credited with `head_start` seconds.
std::size_t fastest(std::size_t count, Stream& stream, const std::function<void(std::size_t)>& run,
                    double head_start = 0);

}  // namespace weft::detail

#pragma once

#include <memory>

#include "backend.hpp"
#include "cuda/memory_pool.hpp"

namespace weft::detail {

/// `pool` belongs to `device`, which the stream keeps alive.
std::shared_ptr<StreamBackend> make_cuda_stream(const Device& device, MemoryPool& pool, Priority priority);
/// The same over a stream that stays the caller's.
std::shared_ptr<StreamBackend> borrow_cuda_stream(const Device& device, MemoryPool& pool,
                                                  cudaStream_t handle);

}  // namespace weft::detail

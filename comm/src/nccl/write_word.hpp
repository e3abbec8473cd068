#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

namespace weft::detail {

/// Queues a store to a word of pinned host memory.
cudaError_t launch_write_word(std::uint64_t* word, std::uint64_t value, cudaStream_t stream);

}  // namespace weft::detail

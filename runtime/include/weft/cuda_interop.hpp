#pragma once

// Opt-in: unlike the rest of Weft's interface, this header needs the CUDA toolkit's.

#include <cuda_runtime_api.h>

#include <weft/stream.hpp>

namespace weft {

/// The stream's CUDA handle, for kernels of your own and for graph capture. The Stream keeps owning it.
/// Throws InvalidArgument for a CPU stream.
cudaStream_t cuda_handle(const Stream& stream);

}  // namespace weft

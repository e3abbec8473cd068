#pragma once

// The GPU's element-wise work, with the contracts of StreamBackend. The stream's GPU must be current.

#include <span>

#include <cuda_runtime_api.h>

#include <weft/tensor.hpp>

#include "fill_values.hpp"

namespace weft::detail {

/// Loads the kernels now: loading one later, beside a kernel that waits for another rank, can deadlock.
cudaError_t load_runtime_kernels();

cudaError_t launch_copy(const TensorView& source, const TensorView& destination, cudaStream_t stream);
cudaError_t launch_fill(const TensorView& destination, const Strides& index_strides, const FillValues& values,
                        cudaStream_t stream);
cudaError_t launch_sum(std::span<const TensorView> terms, const TensorView& total, cudaStream_t stream);

}  // namespace weft::detail

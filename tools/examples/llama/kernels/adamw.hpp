#pragma once

// The optimiser, on flat f32 buffers whose sizes are multiples of 4.

#include <cstdint>

#include <weft/stream.hpp>
#include <weft/tensor.hpp>

namespace llama {

struct AdamWOptions {
    double learning_rate = 1e-4;
    double first_decay = 0.9;
    double second_decay = 0.95;
    double epsilon = 1e-8;
    double weight_decay = 0.1;
    double largest_norm = 1;  ///< A longer gradient is scaled down to this.
};

struct AdamWState {
    weft::Tensor weights{};
    weft::Tensor first_moments{};
    weft::Tensor second_moments{};
    weft::Tensor rounded_weights{};  ///< Optional: a bf16 copy, which each step writes in the same pass.
};

/// One f64: the sum of the squares, in a fixed order.
weft::Tensor sum_of_squares(const weft::TensorView& values, weft::Stream& stream);

/// As PyTorch's clip_grad_norm_ and then AdamW. `step` counts from 1. `squared_norm` is one f64 on the
/// device.
void adamw_step(const AdamWState& state, const weft::TensorView& gradients,
                const weft::TensorView& squared_norm, std::int64_t step, weft::Stream& stream,
                const AdamWOptions& options);

}  // namespace llama

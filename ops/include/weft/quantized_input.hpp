#pragma once

// Lets a norm write the FP8 input of the next layer, which saves that layer a pass over x. The results have
// the same bits either way.
//
//     QuantizedInput fp8(mlp, normed, stream);
//     norm.forward(h, normed, stream, {.quantized = &fp8});
//     mlp.forward(normed, y, stream, {.quantized_x = &fp8});

#include <memory>
#include <vector>

#include <weft/parameter.hpp>

namespace weft {

class ColumnParallelLinear;
class ParallelMlp;

namespace detail {
class WorkingInput;
}  // namespace detail

/// Memory for the FP8 form of x, [own tokens, features], as one layer reads it. If that layer does not
/// quantise its input, this holds nothing and changes nothing.
///
/// It borrows x and the layer's fixed input scales, and is freed in the order of `stream`. It serves any
/// number of steps, but only a norm updates it: do not change x in another way before the layer has read it.
class QuantizedInput {
public:
    /// Only allocates.
    QuantizedInput(const ParallelMlp& reader, const TensorView& x, Stream& stream);
    QuantizedInput(const ColumnParallelLinear& reader, const TensorView& x, Stream& stream);
    /// For the weights in your own memory that read x: for an MLP, up and then its gate if it has one.
    QuantizedInput(const std::vector<LinearTensors>& readers, const TensorView& x, Stream& stream);
    QuantizedInput(QuantizedInput&& other) noexcept;
    QuantizedInput& operator=(QuantizedInput&& other) noexcept;
    ~QuantizedInput();

    detail::WorkingInput* state() const { return state_.get(); }

private:
    std::unique_ptr<detail::WorkingInput> state_;
};

}  // namespace weft

#include <weft/linear.hpp>
#include <weft/mlp.hpp>
#include <weft/quantized_input.hpp>

#include "layers/common/layer_state.hpp"
#include "layers/common/working_input.hpp"

namespace weft {
namespace detail {
namespace {

std::unique_ptr<WorkingInput> make_input(std::span<const LinearTensors> readers, const TensorView& x,
                                         Stream& stream) {
    const Check check("QuantizedInput", stream.device());
    check.that(!readers.empty(), "there are no weights that read x");
    Operands operands(check, "x", x);
    operands.input("x", x, x.shape());
    for (const LinearTensors& reader : readers) {
        if (reader.format.type == WeightType::fp8 && reader.format.input == InputScaling::fixed) {
            operands.stored("input_scale", reader.input_scale, {1}, DType::f32);
        }
    }
    return std::make_unique<WorkingInput>(x.as_matrix(), readers, /*weight_only=*/false, stream);
}

/// All of an MLP's weights but the last, which is down.
std::span<const LinearTensors> without_last(std::span<const LinearTensors> linears) {
    return linears.first(linears.size() - 1);
}

}  // namespace
}  // namespace detail

QuantizedInput::QuantizedInput(const ParallelMlp& reader, const TensorView& x, Stream& stream)
    : state_(detail::make_input(detail::without_last(reader.state().linears()), x, stream)) {}

QuantizedInput::QuantizedInput(const ColumnParallelLinear& reader, const TensorView& x, Stream& stream)
    : QuantizedInput(reader.state().linears(), x, stream) {}

QuantizedInput::QuantizedInput(const std::vector<LinearTensors>& readers, const TensorView& x, Stream& stream)
    : state_(detail::make_input(readers, x, stream)) {}

QuantizedInput::QuantizedInput(QuantizedInput&& other) noexcept = default;
QuantizedInput& QuantizedInput::operator=(QuantizedInput&& other) noexcept = default;
QuantizedInput::~QuantizedInput() = default;

}  // namespace weft

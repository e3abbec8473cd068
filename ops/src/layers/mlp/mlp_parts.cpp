#include "layers/mlp/mlp_parts.hpp"

#include "gemm/validate.hpp"
#include "layers/mlp/mlp_names.hpp"

namespace weft::detail {

void HiddenState::set_stream(Stream& stream) {
    for (Tensor* tensor : {&pre_activations, &output}) {
        if (*tensor) {
            tensor->set_stream(stream);
        }
    }
}

MlpSizes check_mlp(Operands& operands, Pass pass, const MlpTensors& tensors) {
    static const MlpNames all_names("");
    const LinearNames& up = all_names.up.names;
    const LinearNames& down = all_names.down.names;
    const auto check_part = [&](const LinearTensors& linear, const Shape& shape, const LinearNames& names) {
        check_adapted_linear(operands, pass, linear, shape, names);
        check_unreplicated(operands.check(), linear, names);
    };

    validate_activation(operands.check(), tensors.activation);
    const Shape shape = checked_shape(operands, tensors.up, up);
    const MlpSizes sizes{
        .in = shape[1], .hidden = shape[0], .out = checked_shape(operands, tensors.down, down)[0]};
    check_part(tensors.up, shape, up);
    check_part(tensors.down, {sizes.out, sizes.hidden}, down);
    if (is_gated(tensors.activation)) {
        check_part(tensors.gate, shape, all_names.gate.names);
    } else {
        check_no_gate(operands.check(), tensors.gate, tensors.activation);
    }
    return sizes;
}

void describe_mlp(Comparison& comparison, Pass pass, const MlpTensors& tensors) {
    comparison.option("activation", to_string(tensors.activation));
    describe_linear(comparison, pass, Parallel::column, "up.", tensors.up);
    describe_linear(comparison, pass, Parallel::column, "gate.", tensors.gate);
    describe_linear(comparison, pass, Parallel::row, "down.", tensors.down);
}

Expansions expansions_of(const MlpTensors& tensors) {
    Expansions expansions;
    expansions.push_back(tensors.up);
    if (is_gated(tensors.activation)) {
        expansions.push_back(tensors.gate);
    }
    return expansions;
}

Shape pre_activation_shape(Activation activation, std::int64_t tokens, std::int64_t hidden) {
    return {tokens, is_gated(activation) ? 2 * hidden : hidden};
}

PreActivations::PreActivations(Activation activation, const TensorView& both) : z(both) {
    if (both && is_gated(activation)) {
        const std::int64_t hidden = both.size(1) / 2;
        z = both.columns({0, hidden});
        g = both.columns({hidden, 2 * hidden});
    }
}

GemmProblem expansion_problem(const Operand& x, const MlpTensors& tensors, const WorkingWeights& weights,
                              const PreActivations& pre_activations, const TensorView& output,
                              const GemmPolicy& policy) {
    const Operand gate = is_gated(tensors.activation) ? weights[1].transposed() : Operand();
    const ActivationEpilogue epilogue{
        .activation = tensors.activation,
        .bias = tensors.up.bias,
        .pre_activation = pre_activations.z,
        .gate_b = gate.blocks ? TensorView() : gate.values,
        .gate_bias = tensors.gate.bias,
        .gate_pre_activation = pre_activations.g,
    };
    return {.a = x,
            .b = weights[0].transposed(),
            .d = Output{output, epilogue},
            .policy = policy,
            .quantized_gate = gate.blocks ? std::optional(gate) : std::nullopt};
}

}  // namespace weft::detail

#include <utility>

#include <weft/fill.hpp>
#include <weft/norm.hpp>

#include "layers/common/layer_state.hpp"
#include "layers/norm/calls.hpp"

namespace weft {
namespace detail {
namespace {

std::unique_ptr<LayerState> make_state(const Group& group, const NormOptions& options) {
    const Check check("Norm", group.device());
    check.that(options.features > 0, "features is {}, but must be positive", options.features);
    check_epsilon(check, options.epsilon);
    Shard shard = Shard::whole({options.features});
    shard.replicas = group.size();
    shard.replica_index = group.rank();
    const LinearSpec spec{.weight = shard, .bias = options.bias ? std::optional(shard) : std::nullopt};

    ParameterOptions parameters = options.parameters;
    parameters.layout = WeightLayout::out_in;
    if (!parameters.custom_initializer && parameters.initializer != Initializer::none) {
        parameters.custom_initializer = [weight = options.zero_centered ? 0 : 1](const Parameter& parameter,
                                                                                 Stream& stream) {
            fill(parameter.value, parameter.name == "weight" ? weight : 0, stream);
        };
    }
    const auto describe = [options](Comparison& comparison) {
        comparison.option("features", options.features);
        describe_norm_kind(comparison, options.kind, options.epsilon, options.zero_centered);
        comparison.option("bias", options.bias);
    };
    return std::make_unique<LayerState>(check, norm_kind, group, options.dtype,
                                        std::vector<LinearBlock>{{spec}}, parameters, describe);
}

NormTensors parameters_of(const Norm& norm) {
    const LinearTensors& held = norm.state().linears().front();
    return {.kind = norm.options().kind,
            .epsilon = norm.options().epsilon,
            .weight = held.weight,
            .bias = held.bias,
            .weight_gradient = held.weight_gradient,
            .bias_gradient = held.bias_gradient,
            .zero_centered = norm.options().zero_centered};
}

}  // namespace
}  // namespace detail

Norm::Norm(const Group& group, const NormOptions& options)
    : Layer(detail::make_state(group, options)), options_(options) {}

Saved Norm::forward(const TensorView& x, const TensorView& normed, Stream& stream,
                    const NormForwardOptions& options) {
    const auto [working, name] = detail::working_input(x, normed);
    state().begin_local_forward(working, stream, name);
    return state().adopt(norm_forward(group(), x, detail::parameters_of(*this), normed, stream, options));
}

Saved Norm::reduce_and_forward(const TensorView& partial_sum, const TensorView& normed, Stream& stream,
                               const NormForwardOptions& options) {
    const auto [working, name] = detail::working_tensor(partial_sum, normed, options);
    state().begin_forward(working, stream, name);
    return state().adopt(
        reduce_and_norm_forward(group(), partial_sum, detail::parameters_of(*this), normed, stream, options));
}

FusedNorm Norm::into(const TensorView& normed) {
    return {detail::parameters_of(*this), normed, &state()};
}

FusedNorm Norm::into(const TensorView& normed, QuantizedInput& quantized) {
    FusedNorm fused = into(normed);
    fused.quantized = &quantized;
    return fused;
}

void Norm::backward(Saved&& saved, const TensorView& d_normed, const TensorView& d_sum, Stream& stream,
                    const BackwardOptions& options) {
    backward(std::move(saved), d_normed, d_sum, TensorView(), stream, options);
}

void Norm::backward(Saved&& saved, const TensorView& d_normed, const TensorView& d_sum, const TensorView& d_x,
                    Stream& stream, const BackwardOptions& options) {
    if (saved && saved.state()->tokens.spread() == detail::Spread::scattered) {
        state().begin_backward(saved, stream);
    } else {
        state().begin_local_backward(saved, stream);
    }
    norm_backward(std::move(saved), detail::parameters_of(*this), d_normed, d_sum, d_x, stream, options);
}

}  // namespace weft

#include <algorithm>
#include <numeric>
#include <utility>

#include <weft/mlp.hpp>

#include "gemm/validate.hpp"
#include "layers/common/invariant/rules.hpp"
#include "layers/common/layer_state.hpp"
#include "layers/common/weight_formats.hpp"
#include "layers/mlp/mlp_parts.hpp"

namespace weft {
namespace detail {
namespace {

MlpOptions with_defaults(MlpOptions options) {
    if (options.hidden_features == 0) {
        // element_count() refuses a product that overflows.
        options.hidden_features = Shape{4, std::max<std::int64_t>(options.in_features, 0)}.element_count();
    }
    if (options.out_features == 0) {
        options.out_features = options.in_features;
    }
    return options;
}

std::unique_ptr<LayerState> make_state(const Group& group, const MlpOptions& options) {
    const Check check("ParallelMlp", group.device());
    check.that(options.in_features > 0, "in_features is {}, but must be positive", options.in_features);
    check.that(options.out_features > 0, "out_features is {}, but must be positive", options.out_features);
    validate_activation(check, options.activation);
    check.that(is_gated(options.activation) || !options.gate_bias, "gate_bias is set, but {} has no gate",
               to_string(options.activation));
    const std::size_t weights = is_gated(options.activation) ? 3 : 2;
    const auto format = [&](std::size_t index) {
        return format_of(check, options.parameters.formats, index, weights);
    };
    const WeightFormat up = format(0);
    const WeightFormat gate = format(weights - 2);
    const WeightFormat down = format(weights - 1);
    const std::int64_t block = std::lcm(std::lcm(cut_unit(up, 0), cut_unit(gate, 0)), cut_unit(down, 1));
    const Partition split = split_features(check, group, "hidden_features", options.hidden_features,
                                           {options.multiple_of, block, options.parameters.whole_slices});
    const Range hidden = split.range(group.rank());

    const Shape shape{options.hidden_features, options.in_features};
    LinearBlock expansions{column_spec("up.", shape, hidden, options.up_bias, up)};
    if (is_gated(options.activation)) {
        expansions.push_back(column_spec("gate.", shape, hidden, options.gate_bias, gate));
    }
    LinearBlock contraction{row_spec(group, "down.", {options.out_features, options.hidden_features}, hidden,
                                     options.down_bias, down)};
    contraction.front().sliced_features = sliced_features_of(split);
    const auto describe = [options](Comparison& comparison) {
        comparison.option("in_features", options.in_features);
        comparison.option("hidden_features", options.hidden_features);
        comparison.option("out_features", options.out_features);
        comparison.option("activation", to_string(options.activation));
        comparison.option("up_bias", options.up_bias);
        comparison.option("gate_bias", options.gate_bias);
        comparison.option("down_bias", options.down_bias);
        comparison.option("multiple_of", options.multiple_of);
    };
    return std::make_unique<LayerState>(check, mlp_kind, group, options.dtype,
                                        std::vector{expansions, contraction}, options.parameters, describe);
}

}  // namespace

MlpTensors tensors_of(const LayerState& state, Activation activation) {
    const std::vector<LinearTensors>& linears = state.linears();
    return {.activation = activation,
            .up = linears.front(),
            .gate = is_gated(activation) ? linears[1] : LinearTensors(),
            .down = linears.back()};
}

}  // namespace detail

ParallelMlp::ParallelMlp(const Group& group, const MlpOptions& options)
    : Layer(detail::make_state(group, detail::with_defaults(options))),
      options_(detail::with_defaults(options)) {}

Saved ParallelMlp::forward(const TensorView& x, const TensorView& y, Stream& stream,
                           const ForwardOptions& options) {
    state().begin_forward(x, stream);
    return state().adopt(
        mlp_forward(group(), x, detail::tensors_of(state(), options_.activation), y, stream, options));
}

void ParallelMlp::backward(Saved&& saved, const TensorView& dy, const TensorView& dx, Stream& stream,
                           const BackwardOptions& options) {
    state().begin_backward(saved, stream);
    mlp_backward(std::move(saved), detail::tensors_of(state(), options_.activation), dy, dx, stream, options);
}

}  // namespace weft

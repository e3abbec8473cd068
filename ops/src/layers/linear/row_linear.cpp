#include <array>
#include <numeric>
#include <utility>

#include <weft/linear.hpp>
#include <weft/trace_scope.hpp>

#include "layers/common/invariant/rules.hpp"
#include "layers/common/layer_state.hpp"
#include "layers/common/parameter_gradients.hpp"
#include "layers/common/weight_formats.hpp"
#include "layers/common/weights.hpp"
#include "layers/common/working_input.hpp"
#include "layers/lora/adapters.hpp"
#include "layers/norm/calls.hpp"
#include "pipeline/matmul.hpp"

namespace weft {
namespace detail {
namespace {

constexpr LayerKind row_kind{"row linear forward", "row linear backward", /*takes_adapters=*/true};

/// Returns the weight's shape.
Shape check_tensors(Operands& operands, Pass pass, const LinearTensors& linear) {
    const Shape shape = checked_shape(operands, linear);
    check_adapted_linear(operands, pass, linear, shape);
    check_unreplicated(operands.check(), linear);
    return shape;
}

/// Validates either forward. If it `reduces`, its `result` is y, and otherwise this rank's partial sum.
Tokens check_row_forward(const Group& group, const TensorView& x, const LinearTensors& tensors,
                         const TensorView& result, Stream& stream, const ForwardOptions& options,
                         bool reduces) {
    const auto describe = [&](Comparison& comparison) {
        describe_forward(comparison, options);
        describe_linear(comparison, Pass::forward, Parallel::row, "", tensors);
        comparison.all_tokens(x);
    };
    const auto validate = [&] {
        const Check check = check_forward(row_kind, group, stream, options);
        check.that(reduces || !options.residual,
                   "the unreduced form takes no residual: add it after the reduction");
        check.that(reduces || !options.norm,
                   "the unreduced form takes no norm: pass its term to Norm::reduce_and_forward");
        check.that(
            reduces || !options.policy.invariant,
            "policy.invariant is set, but the unreduced form leaves the order of the sums to the caller");
        Tokens tokens = Tokens::of_whole(check, group, split_of(options), "x", x);
        Operands operands(check, "x", x, reduces ? &tokens : nullptr);
        const Shape shape = check_tensors(operands, Pass::forward, tensors);
        operands.input("x", x, tokens.whole_shape(shape[1]));
        if (reduces) {
            check_invariant_output(check, group, tensors, x.dtype(), options);
            check_output(operands, result, tokens.own_shape(shape[0]), options);
            check_fused_norm(operands, group, result, options, stream);
        } else if (options.partial_sums == PartialSums::f32) {
            operands.f32_partial_sum("term", result, tokens.whole_shape(shape[0]), /*written=*/true);
        } else {
            operands.output("term", result, tokens.whole_shape(shape[0]));
        }
        return tokens;
    };
    return reduces ? validate_call(row_kind.forward, group, stream, describe, validate) : validate();
}

/// As sliced_features_of(), where the caller gives this rank's features and the others' are not known.
std::int64_t sliced_features_given(const Group& group, std::int64_t total, Range own,
                                   const WeightFormat& format) {
    if (group.size() > slice_count || !slices_keep_whole(total, cut_unit(format, 1))) {
        return 0;
    }
    const Range expected = sliced_shard(total, group.size(), group.rank());
    return own == expected || (own.empty() && expected.empty()) ? total : 0;
}

std::unique_ptr<LayerState> make_state(const Group& group, const LinearOptions& options) {
    const Check check("RowParallelLinear", group.device());
    check.that(options.out_features > 0, "out_features is {}, but must be positive", options.out_features);
    const WeightFormat format = format_of(check, options.parameters.formats, 0, 1);
    const Partition split =
        split_features(check, group, "in_features", options.in_features,
                       {options.multiple_of, cut_unit(format, 1), options.parameters.whole_slices});
    const Range features = options.features.value_or(split.range(group.rank()));
    check.that(0 <= features.begin && features.begin <= features.end && features.end <= options.in_features,
               "features is {}, but must lie within the {} input features", features, options.in_features);
    // The caller's features may end inside a block of scales. The end of the weight is no cut.
    const auto cut = [&](std::int64_t bound) { return bound == options.in_features ? 0 : bound; };
    LinearSpec spec = row_spec(group, "", {options.out_features, options.in_features}, features, options.bias,
                               refined(format, 1, std::gcd(cut(features.begin), cut(features.end))));
    spec.sliced_features = options.features
                               ? sliced_features_given(group, options.in_features, features, format)
                               : sliced_features_of(split);
    check.that(!options.parameters.whole_slices || spec.sliced_features > 0,
               "parameters.whole_slices is set, so this rank's features must be {}, but they are {}",
               split.range(group.rank()), features);
    const auto describe = [options, features](Comparison& comparison) {
        comparison.option("in_features", options.in_features);
        comparison.option("out_features", options.out_features);
        comparison.option("bias", options.bias);
        comparison.option("multiple_of", options.multiple_of);
        comparison.covers(features, options.in_features);
    };
    return std::make_unique<LayerState>(check, row_kind, group, options.dtype,
                                        std::vector<LinearBlock>{{spec}}, options.parameters, describe);
}

}  // namespace
}  // namespace detail

Saved row_linear_forward(const Group& group, const TensorView& x, const LinearTensors& tensors,
                         const TensorView& y, Stream& stream, const ForwardOptions& options) {
    using namespace detail;
    const TraceScope scope(row_kind.forward, stream);
    const Tokens tokens = check_row_forward(group, x, tensors, y, stream, options, /*reduces=*/true);

    const WorkingWeights weights({&tensors, 1}, x.dtype(), stream);
    const WorkingInput input(x.as_matrix(), {&tensors, 1}, options.weight_only, stream);
    AdapterProducts adapter(Pass::forward, {&tensors, 1}, {&input.rows(), 1}, options.policy, stream);
    ReducingGemm output(
        tokens,
        adapter.joining(output_product(input.operand(input.rows()), weights[0], tensors.bias, y, options)),
        stream);

    input.quantize(stream);
    adapter.run(stream);
    weights.cast(stream);
    output.run(stream);
    output.finish(stream);
    return with_fused_norm(save(row_kind, tokens, x, options), y, options);
}

Saved row_linear_forward_unreduced(const Group& group, const TensorView& x, const LinearTensors& tensors,
                                   const TensorView& term, Stream& stream, const ForwardOptions& options) {
    using namespace detail;
    const TraceScope scope(row_kind.forward, stream);
    const Tokens tokens = check_row_forward(group, x, tensors, term, stream, options, /*reduces=*/false);

    const WorkingWeights weights({&tensors, 1}, x.dtype(), stream);
    const WorkingInput input(x.as_matrix(), {&tensors, 1}, options.weight_only, stream);
    const LinearEpilogue epilogue{.bias =
                                      group.rank() == 0 ? output_bias(tensors.bias, options) : TensorView()};
    AdapterProducts adapter(Pass::forward, {&tensors, 1}, {&input.rows(), 1}, options.policy, stream);
    const ReducedProduct factors =
        adapter.joining({.a = input.operand(input.rows()), .b = weights[0].transposed()});
    PreparedGemm product(
        {.a = factors.a, .b = factors.b, .d = Output{term.as_matrix(), epilogue}, .policy = options.policy},
        stream);

    input.quantize(stream);
    adapter.run(stream);
    weights.cast(stream);
    product.run(stream);
    return save(row_kind, tokens, x, options);
}

void row_linear_backward(Saved&& saved, const LinearTensors& tensors, const TensorView& dy,
                         const TensorView& dx, Stream& stream, const BackwardOptions& options) {
    using namespace detail;
    const TraceScope scope(row_kind.backward, stream);
    BackwardCall call(row_kind, saved, stream, options);
    const auto describe = [&](Comparison& comparison) {
        describe_layer_backward(comparison, call, options, dx);
        describe_linear(comparison, Pass::backward, Parallel::row, "", tensors);
        describe_tokens(comparison, "dy", dy, call.tokens.spread());
    };
    validate_call(row_kind.backward, call.tokens.group(), stream, describe, [&] {
        const Shape shape = check_tensors(call.operands, Pass::backward, tensors);
        call.check.shape("x", call.x, call.tokens.whole_shape(shape[1]));
        call.operands.input("dy", dy, call.tokens.own_shape(shape[0]));
        call.check_input_gradient(dx, options);
    });

    const std::span linears(&tensors, 1);
    if (!dx && !any_gradient(linears)) {
        saved = {};
        return;
    }
    const auto gather = gather_pipeline(call.tokens, dy.as_matrix(), hidden_if(!dx, call.overlap), stream);
    const WorkingWeights weights = dx ? WorkingWeights(linears, dy.dtype(), stream) : WorkingWeights();
    const std::span dys(&gather->buffer(), 1);
    AdapterProducts adapter(Pass::backward, linears, dys, call.policy, stream);
    std::optional<PreparedGemm> input_gradient;
    if (dx) {
        adapter.add_into(std::array{dx.as_matrix()}, stream);
        const LinearEpilogue epilogue{.residual = options.residual_gradient.as_matrix()};
        input_gradient.emplace(GemmProblem{.a = gather->buffer(),
                                           .b = weights[0],
                                           .d = Output{dx.as_matrix(), epilogue},
                                           .policy = call.policy},
                               stream, gather.get());
    }
    // Every rank has all of dy, so each gets the whole bias gradient without a reduction.
    const GradientOptions of_gradients{.accumulate = options.accumulate, .policy = call.policy};
    ParameterGradients gradients(call.tokens.group(), linears, dys, call.x.as_matrix(), stream, of_gradients);
    AdapterGradients adapter_gradients(call.tokens.group(), Parallel::row, linears, adapter, dys,
                                       call.x.as_matrix(), stream, of_gradients);

    const Saved consumed = consume(saved, stream);
    gather->start(stream);
    weights.cast(stream);
    if (input_gradient) {
        input_gradient->run(stream);
    }
    gather->finish(stream);
    adapter.run(stream);
    gradients.run(stream);
    adapter_gradients.run(stream);
}

RowParallelLinear::RowParallelLinear(const Group& group, const LinearOptions& options)
    : Layer(detail::make_state(group, options)), options_(options) {}

Range RowParallelLinear::features() const {
    return state().weight_shard(0).ranges[1];
}

Saved RowParallelLinear::forward(const TensorView& x, const TensorView& y, Stream& stream,
                                 const ForwardOptions& options) {
    state().begin_forward(x, stream);
    return state().adopt(row_linear_forward(group(), x, state().linears().front(), y, stream, options));
}

Saved RowParallelLinear::forward_unreduced(const TensorView& x, const TensorView& term, Stream& stream,
                                           const ForwardOptions& options) {
    state().begin_local_forward(x, stream);
    return state().adopt(
        row_linear_forward_unreduced(group(), x, state().linears().front(), term, stream, options));
}

void RowParallelLinear::backward(Saved&& saved, const TensorView& dy, const TensorView& dx, Stream& stream,
                                 const BackwardOptions& options) {
    state().begin_backward(saved, stream);
    row_linear_backward(std::move(saved), state().linears().front(), dy, dx, stream, options);
}

}  // namespace weft

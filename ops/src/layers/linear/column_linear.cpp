#include <algorithm>
#include <string>
#include <utility>

#include <fmt/ranges.h>

#include <weft/copy.hpp>
#include <weft/linear.hpp>
#include <weft/trace_scope.hpp>

#include "calls/calls.hpp"
#include "gemm/validate.hpp"
#include "layers/common/layer_state.hpp"
#include "layers/common/weight_formats.hpp"
#include "layers/common/working_input.hpp"
#include "layers/linear/column_backward.hpp"
#include "layers/linear/column_problems.hpp"
#include "layers/linear/column_split.hpp"

namespace weft {
namespace detail {
namespace {

constexpr LayerKind column_kind{"column linear forward", "column linear backward", /*takes_adapters=*/true};

/// Validates the weights and their ys or dys. Returns the number of input features.
std::int64_t check_projections(Operands& operands, Pass pass, const Tokens& tokens,
                               const std::vector<LinearTensors>& linears, const std::vector<TensorView>& ys) {
    const Group& group = tokens.group();
    const std::int64_t in = checked_shape(operands, linears[0])[1];
    for (std::size_t j = 0; j < linears.size(); ++j) {
        const std::int64_t out = checked_shape(operands, linears[j])[0];
        check_adapted_linear(operands, pass, linears[j], {out, in});
        if (pass == Pass::forward && ys.size() == 1 && ys[j] && ys[j].dtype() == DType::f32) {
            // A head's logits, which stay as unrounded as a partial sum may.
            operands.f32_partial_sum("y", ys[j], tokens.whole_shape(out), /*written=*/true);
        } else if (pass == Pass::forward) {
            operands.output("y", ys[j], tokens.whole_shape(out));
        } else {
            operands.input("dy", ys[j], tokens.whole_shape(out));
        }
        if (const std::optional<Partition>& replicas = linears[j].replicas) {
            operands.check().that(replicas->total() == group.size(),
                                  "the replicas of weight {} cover {} ranks, but the group has {}", j,
                                  replicas->total(), group.size());
        }
    }
    return in;
}

void check_counts(const Check& check, std::size_t weights, std::string_view name, std::size_t given) {
    check.that(weights > 0, "there is no weight");
    check.that(weights == given, "there are {} weights, but {} {}", weights, given, name);
}

void describe_weights(Comparison& comparison, Pass pass, const std::vector<LinearTensors>& linears) {
    comparison.add(fmt::format("{} weights", linears.size()));
    for (std::size_t j = 0; j < linears.size(); ++j) {
        describe_linear(comparison, pass, Parallel::column, std::to_string(j) + ".", linears[j]);
    }
}

void check_backward(BackwardCall& call, const std::vector<LinearTensors>& tensors,
                    const std::vector<TensorView>& dys, const TensorView& dx, Stream& stream,
                    const BackwardOptions& options, bool is_async) {
    const auto describe = [&](Comparison& comparison) {
        comparison.add(is_async ? "backward_async" : "backward");
        describe_layer_backward(comparison, call, options, dx);
        describe_weights(comparison, Pass::backward, tensors);
        describe_tokens(comparison, "residual_gradient", options.residual_gradient, call.tokens.spread());
    };
    validate_call(column_kind.backward, call.tokens.group(), stream, describe, [&] {
        call.check.that(!is_async || call.tokens.spread() == Spread::replicated,
                        "the async form all-reduces dx, so its forward must run without sequence_parallel");
        call.check.that(!is_async || !options.residual_gradient,
                        "the async form takes no residual_gradient: add it to dx after the wait");
        call.check.that(!is_async || std::ranges::none_of(tensors,
                                                          [](const LinearTensors& linear) {
                                                              return static_cast<bool>(linear.lora_a);
                                                          }),
                        "the async form takes no adapters: use backward");
        check_counts(call.check, tensors.size(), "dys", dys.size());
        const std::int64_t in = check_projections(call.operands, Pass::backward, call.tokens, tensors, dys);
        call.check.shape("x", call.x, call.tokens.own_shape(in));
        call.check_input_gradient(dx, options);
    });
}

/// Starts the all-reduce of `partial_sum`, which the group's stream then rounds into dx and frees.
Pending all_reduce_and_round(const Group& group, Tensor partial_sum, const TensorView& dx, Stream& stream) {
    return start_call(group, "all_reduce", stream, [&](Call& call) {
        queue_all_reduce(call, partial_sum, partial_sum, {});
        copy(partial_sum, dx, call.stream());
        if (call.stream().device() == stream.device()) {
            partial_sum.set_stream(call.stream());
        } else {
            stream.wait(
                call.stream().record());  // Memory from another handle to the CPU is freed on its own stream.
        }
        partial_sum = {};
    });
}

/// KV heads that end inside a block of scales make the blocks smaller, but only on several ranks.
void check_whole_blocks(const Check& check, const ParameterOptions& options,
                        const std::vector<LinearTensors>& linears) {
    for (std::size_t j = 0; j < linears.size(); ++j) {
        const WeightFormat format = format_of(check, options.formats, j, linears.size());
        check.that(linears[j].format == format,
                   "policy.invariant is set, but the heads cut the blocks of {}.weight ({}), so its scales "
                   "depend on the ranks",
                   j, describe(format));
    }
}

std::unique_ptr<LayerState> make_state(const Group& group, const ColumnLinearOptions& options) {
    const Check check("ColumnParallelLinear", group.device());
    check.that(options.in_features > 0, "in_features is {}, but must be positive", options.in_features);
    const LinearBlock block = split_columns(check, group, options);
    const auto describe = [options](Comparison& comparison) {
        comparison.option("in_features", options.in_features);
        comparison.add(fmt::format("out_features [{}]", fmt::join(options.out_features, ", ")));
        comparison.option("bias", options.bias);
        comparison.option("multiple_of", options.multiple_of);
        comparison.option("kv_heads", options.kv_heads);
    };
    return std::make_unique<LayerState>(check, column_kind, group, options.dtype,
                                        std::vector<LinearBlock>{block}, options.parameters, describe);
}

}  // namespace
}  // namespace detail

Saved column_linear_forward(const Group& group, const TensorView& x,
                            const std::vector<LinearTensors>& tensors, const std::vector<TensorView>& ys,
                            Stream& stream, const ForwardOptions& options) {
    using namespace detail;
    const TraceScope scope(column_kind.forward, stream);
    const auto describe = [&](Comparison& comparison) {
        describe_forward(comparison, options);
        describe_weights(comparison, Pass::forward, tensors);
        comparison.all_tokens(ys.empty() ? TensorView() : ys[0]);
        describe_input(comparison, x, options);
    };
    const Tokens tokens = validate_call(column_kind.forward, group, stream, describe, [&] {
        const Check check = check_forward(column_kind, group, stream, options);
        check_counts(check, tensors.size(), "ys", ys.size());
        check.that(!options.residual, "a column-parallel layer takes no residual");
        check.that(!options.norm, "a column-parallel layer takes no norm");
        Tokens found = Tokens::of_whole(check, group, split_of(options), "y", ys[0]);
        Operands operands(check, "x", x, &found);
        operands.input("x", x,
                       found.own_shape(check_projections(operands, Pass::forward, found, tensors, ys)));
        WorkingInput::check_quantized_x(check, x, tensors, options);
        validate_invariance(check, options.policy, x.dtype(), stream.device());
        return found;
    });

    const WorkingInput input = WorkingInput::of_call(x.as_matrix(), tensors, options, stream);
    const auto gather = gather_pipeline(tokens, input.rows(), options.overlap, stream);
    const WorkingWeights weights(tensors, x.dtype(), stream);
    const std::vector<TensorView> outputs = as_matrices(ys);
    auto [split, replicated] =
        column_forward_problems(input.operand(gather->buffer()), tensors, weights, outputs, options);
    std::optional<PreparedGemm> split_gemm;
    std::optional<PreparedGemm> replicated_gemm;
    if (!split.d.empty()) {
        split_gemm.emplace(split, stream, gather.get());
    }
    if (!replicated.d.empty()) {
        replicated_gemm.emplace(replicated, stream);
    }
    AdapterProducts adapters(Pass::forward, tensors, {&gather->buffer(), 1}, options.policy, stream);
    adapters.add_into(outputs, stream);

    input.quantize(stream);
    gather->start(stream);
    weights.cast(stream);
    if (split_gemm) {
        split_gemm->run(stream);
    }
    gather->finish(stream);
    if (replicated_gemm) {
        replicated_gemm->run(stream);
    }
    adapters.run(stream);
    return save(column_kind, tokens, x, options);
}

void column_linear_backward(Saved&& saved, const std::vector<LinearTensors>& tensors,
                            const std::vector<TensorView>& dys, const TensorView& dx, Stream& stream,
                            const BackwardOptions& options) {
    using namespace detail;
    const TraceScope scope(column_kind.backward, stream);
    BackwardCall call(column_kind, saved, stream, options);
    check_backward(call, tensors, dys, dx, stream, options, /*is_async=*/false);

    const auto gather = any_weight_gradient(tensors) ? gather_pipeline(call.tokens, call.x.as_matrix(),
                                                                       hidden_if(true, call.overlap), stream)
                                                     : nullptr;
    const WorkingWeights weights = dx ? WorkingWeights(tensors, call.x.dtype(), stream) : WorkingWeights();
    ColumnBackward gradients(call, tensors, weights, gather.get(), as_matrices(dys), dx, stream, options);

    const Saved consumed = consume(saved, stream);
    if (gather) {
        gather->start(stream);
    }
    weights.cast(stream);
    gradients.run(stream);
}

Pending column_linear_backward_async(Saved&& saved, const std::vector<LinearTensors>& tensors,
                                     const std::vector<TensorView>& dys, const TensorView& dx, Stream& stream,
                                     const BackwardOptions& options) {
    using namespace detail;
    BackwardCall call(column_kind, saved, stream, options);
    check_backward(call, tensors, dys, dx, stream, options, /*is_async=*/true);

    const Group& group = call.tokens.group();
    const std::vector<TensorView> matrices = as_matrices(dys);
    const WorkingWeights weights = dx ? WorkingWeights(tensors, call.x.dtype(), stream) : WorkingWeights();
    Tensor wide_term;
    if (group.size() > 1 && dx.element_count() > 0 &&
        partial_sum_type(call.partial_sums, dx.dtype()) != dx.dtype()) {
        wide_term = Tensor(dx.shape(), DType::f32, stream);
    }
    std::optional<PreparedGemm> term;
    if (dx) {
        term.emplace(
            column_term_problem(matrices, weights, (wide_term ? wide_term : dx).as_matrix(), {}, call.policy),
            stream);
    }
    ParameterGradients gradients(group, tensors, matrices, call.x.as_matrix(), stream,
                                 {.accumulate = options.accumulate, .policy = call.policy});

    const Saved consumed = consume(saved, stream);
    Pending sum;
    if (term) {
        weights.cast(stream);
        term->run(stream);
        sum = wide_term ? all_reduce_and_round(group, std::move(wide_term), dx, stream)
                        : group.all_reduce_async(dx, dx, stream);
    }
    gradients.run(stream);
    return sum;
}

ColumnParallelLinear::ColumnParallelLinear(const Group& group, const ColumnLinearOptions& options)
    : Layer(detail::make_state(group, options)), options_(options) {}

Range ColumnParallelLinear::features(std::size_t weight) const {
    const int out_axis = options_.parameters.layout == WeightLayout::out_in ? 0 : 1;
    return parameter(std::to_string(weight) + ".weight").shard.ranges[out_axis];
}

Partition ColumnParallelLinear::partition(std::size_t weight) const {
    const detail::Check check("ColumnParallelLinear::partition", group().device());
    return detail::column_partition(check, group(), options_, weight);
}

Saved ColumnParallelLinear::forward(const TensorView& x, const std::vector<TensorView>& ys, Stream& stream,
                                    const ForwardOptions& options) {
    state().begin_forward(x, stream);
    if (options.policy.invariant) {
        detail::check_whole_blocks({detail::column_kind.forward, group().device()}, options_.parameters,
                                   state().linears());
    }
    return state().adopt(column_linear_forward(group(), x, state().linears(), ys, stream, options));
}

Saved ColumnParallelLinear::forward(const TensorView& x, const TensorView& y, Stream& stream,
                                    const ForwardOptions& options) {
    return forward(x, std::vector{y}, stream, options);
}

void ColumnParallelLinear::backward(Saved&& saved, const std::vector<TensorView>& dys, const TensorView& dx,
                                    Stream& stream, const BackwardOptions& options) {
    state().begin_backward(saved, stream);
    column_linear_backward(std::move(saved), state().linears(), dys, dx, stream, options);
}

void ColumnParallelLinear::backward(Saved&& saved, const TensorView& dy, const TensorView& dx, Stream& stream,
                                    const BackwardOptions& options) {
    backward(std::move(saved), std::vector{dy}, dx, stream, options);
}

Pending ColumnParallelLinear::backward_async(Saved&& saved, const std::vector<TensorView>& dys,
                                             const TensorView& dx, Stream& stream,
                                             const BackwardOptions& options) {
    state().begin_backward(saved, stream);
    return column_linear_backward_async(std::move(saved), state().linears(), dys, dx, stream, options);
}

}  // namespace weft

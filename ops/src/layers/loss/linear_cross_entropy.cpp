#include <weft/linear_cross_entropy.hpp>
#include <weft/trace_scope.hpp>

#include "gemm/validate.hpp"
#include "layers/common/layer_state.hpp"
#include "layers/loss/chunked_loss.hpp"
#include "layers/vocabulary/operands.hpp"
#include "pipeline/pipelines.hpp"

namespace weft {
namespace detail {
namespace {

/// One call makes both passes.
constexpr LayerKind linear_loss_kind{"linear_cross_entropy", "linear_cross_entropy"};

/// A call's arguments, as it was given them.
struct LinearLossCall {
    Pass pass() const { return d_losses ? Pass::backward : Pass::forward; }
    ForwardOptions forward_options() const {
        return {.sequence_parallel = options.sequence_parallel,
                .overlap = options.overlap,
                .inference = !d_losses,
                .policy = options.policy,
                .token_partition = options.token_partition,
                .partial_sums = options.partial_sums};
    }

    void describe(Comparison& comparison) const;
    /// Leaves the per-token tensors in `flat`, with d_losses only broadcast.
    Tokens validate(LossTensors& flat, const Stream& stream) const;

    const Group& group;
    const Partition& vocabulary;
    const LinearTensors& head;
    const TensorView& x;
    const TensorView& targets;
    const TensorView& d_losses;
    const TensorView& losses;
    const TensorView& dx;
    const LinearCrossEntropyOptions& options;
};

void LinearLossCall::describe(Comparison& comparison) const {
    comparison.same_values("d_losses", d_losses);
    describe_forward(comparison, forward_options());
    comparison.option("ignore_index", options.loss.ignore_index);
    comparison.option("label_smoothing", options.loss.label_smoothing);
    comparison.option("accumulate", options.accumulate);
    comparison.option("max_logit_bytes", options.max_logit_bytes);
    comparison.option("f32_logits", options.f32_logits);
    comparison.presence("dx", static_cast<bool>(dx));
    describe_linear(comparison, pass(), Parallel::column, "", head);
    describe_ids(comparison, vocabulary, "targets", targets);
    describe_input(comparison, x, forward_options());
}

Tokens LinearLossCall::validate(LossTensors& flat, const Stream& stream) const {
    const Check check = check_forward(linear_loss_kind, group, stream, forward_options());
    check_smoothing(check, options.loss.label_smoothing);
    check.that(options.max_logit_bytes > 0, "max_logit_bytes is {}, but must be positive",
               options.max_logit_bytes);
    check.that(d_losses || !dx, "there is a dx, but no d_losses to compute it from");
    check.that(!head.replicas, "the weight has replicas, but each id of a vocabulary lies on one rank");
    const Range own = own_ids(check, group, vocabulary);
    flat.targets = id_vector(check, "targets", targets);
    flat.losses = result_column(check, "losses", losses, targets.shape());
    if (d_losses) {
        flat.d_losses = for_each_token(check, "d_losses", d_losses, DType::f32, targets.shape());
    } else {
        flat.head.weight_gradient = flat.head.bias_gradient = {};
    }

    Tokens tokens = Tokens::of_whole(check, group, split_of(forward_options()), "targets",
                                     targets.reshaped(with_last_axis(targets.shape(), 1)));
    Operands operands(check, "x", x, &tokens);
    const std::int64_t features = checked_shape(operands, head)[1];
    check_linear(operands, pass(), head, {own.size(), features});
    operands.input("x", x, tokens.own_shape(features));
    validate_invariance(check, options.policy, x.dtype(), stream.device());
    if (dx) {
        operands.output("dx", dx, x.shape());
    }
    check_apart(check,
                {{"x", x},
                 {"weight", head.weight},
                 {"bias", head.bias},
                 {"weight_scale", head.weight_scale},
                 {"weight_zero_point", head.weight_zero_point},
                 {"targets", targets},
                 {"d_losses", d_losses}},
                {{"losses", losses},
                 {"dx", dx},
                 {"weight_gradient", flat.head.weight_gradient},
                 {"bias_gradient", flat.head.bias_gradient}});
    return tokens;
}

}  // namespace
}  // namespace detail

void linear_cross_entropy(const Group& group, const Partition& vocabulary, const LinearTensors& head,
                          const TensorView& x, const TensorView& targets, const TensorView& d_losses,
                          const TensorView& losses, const TensorView& dx, Stream& stream,
                          const LinearCrossEntropyOptions& options) {
    using namespace detail;
    if (options.loss.invariant && !options.policy.invariant) {
        LinearCrossEntropyOptions both = options;
        both.policy.invariant = true;
        return linear_cross_entropy(group, vocabulary, head, x, targets, d_losses, losses, dx, stream, both);
    }
    const TraceScope scope(linear_loss_kind.forward, stream);
    const LinearLossCall call{group, vocabulary, head, x, targets, d_losses, losses, dx, options};
    LossTensors tensors{.head = head};
    const Tokens tokens = validate_call(
        linear_loss_kind.forward, group, stream, [&](Comparison& comparison) { call.describe(comparison); },
        [&] { return call.validate(tensors, stream); });

    Tensor room;
    if (d_losses) {
        tensors.d_losses = as_column(tensors.d_losses, room, stream);
    }
    ReduceJob sum{.y = dx.as_matrix(), .partial_sums = options.partial_sums};
    Tensor partial_sum;
    if (dx && group.size() > 1) {
        sum.partial = partial_sum = Tensor({tokens.total(), dx.size(-1)}, sum.partial_type(), stream);
    }
    tensors.dx = partial_sum ? sum.partial : sum.y;
    const auto gather = gather_pipeline(tokens, x.as_matrix(), hidden_if(true, options.overlap), stream);
    tensors.x = gather->buffer();
    ChunkedLoss loss(group, vocabulary, tensors, stream, options);

    gather->start(stream);
    loss.start(stream);
    gather->finish(stream);
    loss.run(stream);
    const auto reduction = partial_sum ? start_reduction(tokens, sum, options.overlap, stream) : nullptr;
    loss.finish(stream);
    if (reduction) {
        reduction->finish(stream);
    }
}

void linear_cross_entropy(ColumnParallelLinear& head, const TensorView& x, const TensorView& targets,
                          const TensorView& d_losses, const TensorView& losses, const TensorView& dx,
                          Stream& stream, const LinearCrossEntropyOptions& options) {
    head.state().begin_forward(x, stream);
    const std::vector<LinearTensors>& linears = head.state().linears();
    detail::Check(detail::linear_loss_kind.forward, head.group().device())
        .that(linears.size() == 1, "the head has {} weights, but must have one", linears.size());
    linear_cross_entropy(head.group(), head.partition(), linears.front(), x, targets, d_losses, losses, dx,
                         stream, options);
}

}  // namespace weft

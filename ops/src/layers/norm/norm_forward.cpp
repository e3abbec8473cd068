#include <array>
#include <cmath>
#include <utility>

#include <weft/trace_scope.hpp>

#include "layers/common/layer_state.hpp"
#include "layers/common/working_input.hpp"
#include "layers/norm/calls.hpp"

namespace weft {
namespace detail {
namespace {

/// Validates what forward uses of a norm whose output has this shape.
void check_norm(Operands& operands, const NormTensors& tensors, const TensorView& normed,
                const QuantizedInput* quantized, const Shape& shape) {
    check_weight(operands, tensors, shape[-1]);
    operands.parameter("the norm's bias", tensors.bias, {shape[-1]});
    operands.output("normed", normed, shape);
    if (quantized != nullptr) {
        WorkingInput::checked(operands.check(), "quantized", *quantized, "normed", normed.as_matrix());
    }
}

/// Backward needs no more of the tokens than their group, and whether they are scattered.
Saved save_norm(const Tokens& tokens, const TensorView& sum, bool inference, SavedNorm kept) {
    return save(norm_kind, tokens, sum, {.inference = inference}, kept);
}

TokenSplit split_for(const NormForwardOptions& options) {
    return {.spread = options.sequence_parallel ? Spread::scattered : Spread::replicated,
            .partition = options.token_partition};
}

/// What a reduction has to compare besides its input.
void describe_norm_forward(Comparison& comparison, const NormTensors& tensors,
                           const NormForwardOptions& options) {
    comparison.option("sequence_parallel", options.sequence_parallel);
    comparison.option("sharded_rows", options.sharded_rows);
    comparison.add_options(split_for(options));
    comparison.add_options(options.overlap, options.partial_sums, {});
    comparison.option("inference", options.inference);
    comparison.presence("residual", static_cast<bool>(options.residual));
    comparison.presence("sum", static_cast<bool>(options.sum));
    describe_norm(comparison, Pass::forward, tensors);
}

/// The rows of a norm that is not part of a reduction. Backward needs only their group and their spread.
Tokens rows_of_norm(const Check& check, const Group& group, const TensorView& x,
                    const NormForwardOptions& options) {
    return Tokens::of_own(check, group,
                          options.sharded_rows ? TokenSplit{Spread::scattered} : split_for(options), "x", x);
}

/// Validates all but the input of either forward. `shape` is that of the outputs.
void check_forward_tensors(Operands& operands, const NormTensors& tensors, const TensorView& normed,
                           const Shape& shape, const NormForwardOptions& options) {
    check_norm(operands, tensors, normed, options.quantized, shape);
    if (options.sum) {
        operands.sum("sum", options.sum, shape, /*may_be_f32=*/true);
    }
    if (options.residual) {
        operands.summand("residual", options.residual, shape, /*may_be_f32=*/true, options.sum);
    }
}

/// An f32 residual stream must not be rounded on its way.
void check_sum_holds(const Check& check, std::string_view name, const TensorView& term,
                     const TensorView& normed, const NormForwardOptions& options) {
    check.that(!term || term.dtype() == normed.dtype() || (options.sum && options.sum.dtype() == DType::f32),
               "{} is f32 but normed is {}, so there must be a sum in f32", name, normed.dtype());
}

/// The input of either forward may be the same view as one output.
void check_input(Operands& operands, std::string_view name, const TensorView& input, const TensorView& normed,
                 const NormForwardOptions& options) {
    operands.summand(name, input, input.shape(), /*may_be_f32=*/true,
                     same_view(input, normed) ? normed : options.sum);
}

}  // namespace

void check_epsilon(const Check& check, float epsilon) {
    check.that(std::isfinite(epsilon) && epsilon >= 0, "epsilon is {}, but must be finite and not negative",
               epsilon);
}

void check_weight(Operands& operands, const NormTensors& tensors, std::int64_t features) {
    check_epsilon(operands.check(), tensors.epsilon);
    operands.check().input("the norm's weight", tensors.weight);
    operands.parameter("the norm's weight", tensors.weight, {features});
}

WorkingTensor working_input(const TensorView& x, const TensorView& normed) {
    if (x && x.dtype() == DType::f32) {
        return {normed, "normed"};
    }
    return {x, "x"};
}

WorkingTensor working_output(const TensorView& y, const ForwardOptions& options) {
    if (options.norm && y.dtype() == DType::f32) {
        return {options.norm->normed, "normed"};
    }
    return {y, "y"};
}

WorkingTensor working_tensor(const TensorView& partial_sum, const TensorView& normed,
                             const NormForwardOptions& options) {
    if (options.partial_sums == PartialSums::f32) {
        return {normed, "normed"};
    }
    return {partial_sum, "partial_sum"};
}

void check_fused_norm(Operands& operands, const Group& group, const TensorView& y,
                      const ForwardOptions& options, Stream& stream) {
    if (!options.norm) {
        return;
    }
    if (LayerState* owner = options.norm->owner) {
        operands.check().that(owner->group() == group, "the norm belongs to another group than the layer");
        const auto [working, name] = working_output(y, options);
        owner->join_forward(working, stream, name);
    }
    check_norm(operands, options.norm->tensors, options.norm->normed, options.norm->quantized, y.shape());
}

Saved with_fused_norm(Saved saved, const TensorView& y, const ForwardOptions& options) {
    if (saved && options.norm) {
        Saved norm = save_norm(saved.state()->tokens, y, false, {.dtype = options.norm->normed.dtype()});
        const LayerState* owner = options.norm->owner;
        saved.state()->norm = owner != nullptr ? owner->adopt(std::move(norm)) : std::move(norm);
    }
    return saved;
}

}  // namespace detail

Saved norm_forward(const Group& group, const TensorView& x, const NormTensors& tensors,
                   const TensorView& normed, Stream& stream, const NormForwardOptions& options) {
    using namespace detail;
    const TraceScope scope(norm_kind.forward, stream);
    const Check check = check_call(norm_kind.forward, group, stream);
    const Tokens tokens = rows_of_norm(check, group, x, options);
    const auto [working, name] = working_input(x, normed);
    Operands operands(check, name, working);
    check_input(operands, "x", x, normed, options);
    check_forward_tensors(operands, tensors, normed, x.shape(), options);
    check_sum_holds(check, "residual", options.residual, normed, options);
    if (options.residual || options.sum) {
        check_sum_holds(check, "x", x, normed, options);
    }
    const bool in_place = x.element_count() > 0 && same_view(x, normed);  // Empty tensors all look alike.
    check.that(options.inference || options.sum || !(options.residual || in_place),
               "backward reads what is normed, so {} requires a sum, except for inference",
               options.residual ? "a residual" : "a norm in place");

    sum_with_addends(std::array{x.as_matrix()}, {.residual = options.residual.as_matrix()},
                     options.sum.as_matrix(), row_norm(tensors, normed, options.quantized), stream);
    return save_norm(tokens, options.sum ? options.sum : x, options.inference,
                     {.dtype = normed.dtype(),
                      .expects_distinct_rows =
                          options.sequence_parallel && !options.sharded_rows && !options.token_partition});
}

Saved reduce_and_norm_forward(const Group& group, const TensorView& partial_sum, const NormTensors& tensors,
                              const TensorView& normed, Stream& stream, const NormForwardOptions& options) {
    using namespace detail;
    const TraceScope scope(norm_kind.forward, stream);
    const auto describe = [&](Comparison& comparison) {
        describe_norm_forward(comparison, tensors, options);
        comparison.all_tokens(partial_sum);
        describe_tokens(comparison, "residual", options.residual, split_for(options).spread);
    };
    const Tokens tokens = validate_call(norm_kind.forward, group, stream, describe, [&] {
        const Check check = check_call(norm_kind.forward, group, stream);
        check.that(!options.sharded_rows,
                   "a reduction takes no sharded_rows: every rank's partial sum has all rows");
        Tokens found = Tokens::of_whole(check, group, split_for(options), "partial_sum", partial_sum);
        const auto [working, name] = working_tensor(partial_sum, normed, options);
        Operands operands(check, name, working, &found);
        if (partial_sum.dtype() == working.dtype()) {
            check_input(operands, "partial_sum", partial_sum, normed, options);
        } else {
            operands.f32_partial_sum("partial_sum", partial_sum, partial_sum.shape(), /*written=*/false);
        }
        check_forward_tensors(operands, tensors, normed, found.own_shape(partial_sum.size(-1)), options);
        check_sum_holds(check, "residual", options.residual, normed, options);
        check.that(options.inference || options.sum,
                   "backward reads what is normed, so a reduction requires a sum, except for inference");
        return found;
    });

    reduce_partial(tokens,
                   {.y = (options.sum ? options.sum : normed).as_matrix(),
                    .addends = {.residual = options.residual.as_matrix()},
                    .norm = row_norm(tensors, normed, options.quantized),
                    .partial = partial_sum.as_matrix(),
                    .partial_sums = options.partial_sums},
                   options.overlap, stream);
    return save_norm(tokens, options.sum, options.inference, {.dtype = normed.dtype()});
}

}  // namespace weft

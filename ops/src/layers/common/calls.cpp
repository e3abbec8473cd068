#include "layers/common/calls.hpp"

#include <utility>

#include "gemm/validate.hpp"
#include "layers/common/invariant/rules.hpp"
#include "layers/common/working_input.hpp"

namespace weft {

Saved::Saved() = default;
Saved::Saved(std::unique_ptr<detail::SavedState> state) : state_(std::move(state)) {}
Saved::Saved(Saved&& other) noexcept = default;
Saved& Saved::operator=(Saved&& other) noexcept = default;
Saved::~Saved() = default;

Saved Saved::take_norm() {
    return state_ ? std::move(state_->norm) : Saved();
}

namespace detail {

Check check_forward(const LayerKind& kind, const Group& group, const Stream& stream,
                    const ForwardOptions& options) {
    const Check check = check_call(kind.forward, group, stream);
    check.that(options.recompute >= 0 && options.recompute <= 2, "recompute is {}, but must be 0, 1 or 2",
               options.recompute);
    validate_policy(check, options.policy);
    if (options.policy.invariant) {
        check_slice_ranks(check, "policy.invariant", group.size());
    }
    return check;
}

SavedState::SavedState(const LayerKind& kind, Tokens call_tokens, const TensorView& input,
                       const ForwardOptions& options)
    : forward(kind.forward),
      tokens(std::move(call_tokens)),
      x(input),
      overlap(options.overlap),
      policy(options.policy),
      partial_sums(options.partial_sums) {}

Saved save(const LayerKind& kind, const Tokens& tokens, const TensorView& x, const ForwardOptions& options) {
    return options.inference ? Saved() : Saved(std::make_unique<SavedState>(kind, tokens, x, options));
}

SavedState& state_of(const Saved& saved, const LayerKind& kind, const Stream& stream) {
    const Check check(kind.backward, stream.device());
    if (!saved) {
        check.fail(
            "the saved state is empty: backward has consumed it, or forward ran for inference. For a fused "
            "norm, call take_norm() before its layer's backward");
    }
    check.that(saved.state()->forward == kind.forward, "the saved state comes from another layer's {}",
               saved.state()->forward);
    return *saved.state();
}

BackwardCall::BackwardCall(const LayerKind& kind, const Saved& saved, const Stream& stream,
                           const BackwardOptions& options)
    : state(state_of(saved, kind, stream)),
      tokens(state.tokens),
      x(options.x ? options.x : state.x),
      check(check_call(kind.backward, tokens.group(), stream)),
      operands(check, "x", state.x, &tokens),
      overlap(options.overlap.value_or(state.overlap)),
      policy(for_gradients(options.policy.value_or(state.policy))),
      partial_sums(options.partial_sums.value_or(state.partial_sums)) {
    validate_policy(check, policy);
    operands.input("x", x, state.x.shape());
}

void BackwardCall::check_input_gradient(const TensorView& dx, const BackwardOptions& options,
                                        std::string_view name) {
    if (dx) {
        operands.output(name, dx, x.shape());
    }
    if (options.residual_gradient) {
        check.that(static_cast<bool>(dx), "there is a residual_gradient, but no {} to add it to", name);
        operands.input("residual_gradient", options.residual_gradient, x.shape(), dx);
    }
}

Saved consume(Saved& saved, Stream& stream) {
    saved.state()->set_stream(stream);
    return std::move(saved);
}

void check_replaceable_input(Operands& operands, const TensorView& x, const Shape& shape, const TensorView& y,
                             const ForwardOptions& options) {
    const TensorView& alias = options.norm && same_view(x, options.norm->normed) ? options.norm->normed : y;
    operands.input("x", x, shape, options.inference ? alias : TensorView());
}

void check_output(Operands& operands, const TensorView& y, const Shape& shape,
                  const ForwardOptions& options) {
    operands.sum("y", y, shape, /*may_be_f32=*/options.norm.has_value());
    if (options.residual) {
        operands.summand("residual", options.residual, shape, y.dtype() == DType::f32, y);
    }
}

RowNorm row_norm(const NormTensors& tensors, const TensorView& normed, QuantizedInput* quantized) {
    return {tensors.weight,
            tensors.bias,
            normed.as_matrix(),
            tensors.epsilon,
            tensors.kind == NormKind::layer,
            tensors.zero_centered,
            quantized != nullptr ? quantized->state()->leave_to_norm() : nullptr};
}

RowNorm fused_norm(const ForwardOptions& options) {
    return options.norm ? row_norm(options.norm->tensors, options.norm->normed, options.norm->quantized)
                        : RowNorm();
}

ReducedProduct output_product(const Operand& x, const Operand& weight, const TensorView& bias,
                              const TensorView& y, const ForwardOptions& options) {
    return {.a = x,
            .b = weight.transposed(),
            .y = y.as_matrix(),
            .addends = {.bias = output_bias(bias, options), .residual = options.residual.as_matrix()},
            .norm = fused_norm(options),
            .overlap = options.overlap,
            .policy = options.policy,
            .partial_sums = options.partial_sums};
}

}  // namespace detail
}  // namespace weft

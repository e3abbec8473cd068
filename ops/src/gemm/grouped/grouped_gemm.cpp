#include <vector>

#include <weft/grouped_gemm.hpp>
#include <weft/trace_scope.hpp>

#include "checked_views.hpp"
#include "gemm/grouped/grouped_multiplier.hpp"
#include "gemm/grouped/validate_clamp.hpp"

namespace weft {
namespace detail {
namespace {

/// Validates a grouped call's tensors in turn, and that no output overlaps another tensor.
class GroupedCall {
public:
    enum class Type : std::uint8_t { of_a, of_a_or_f32, compute };

    GroupedCall(std::string_view operation, const TensorView& a, const TensorView& offsets,
                const Stream& stream)
        : check(operation, stream.device()), dtype_(a.dtype()) {
        check_axes("a", a, 2);
        check.compute_type("a", a);
        add("a", a, false);
        check.input("offsets", offsets);
        check_indices("offsets", offsets);
        check.that(offsets.size(0) > 0, "offsets is empty, but needs one more entry than there are groups");
    }

    void check_axes(std::string_view name, const TensorView& view, int axes) const {
        check.input(name, view);
        check.that(view.axes() == axes, "{} is {}, but must have {} axes", name, view, axes);
    }

    /// The rows of `matrix`, once `order` has been applied.
    std::int64_t gathered_rows(std::string_view name, const TensorView& order, const TensorView& matrix) {
        check_indices(name, order);
        return (order ? order : matrix).size(0);
    }

    // These skip an absent view. An input may be the same view as the output `may_be`.

    void input(std::string_view name, const TensorView& view, const Shape& shape, Type type = Type::of_a,
               const TensorView& may_be = {}) {
        if (view && !same_view(view, may_be)) {
            check.input(name, view);
            check_form(name, view, shape, type);
            add(name, view, false);
        }
    }

    void output(std::string_view name, const TensorView& view, const Shape& shape, Type type = Type::of_a) {
        if (view) {
            check.output(name, view);
            check_form(name, view, shape, type);
            add(name, view, true);
        }
    }

    /// The first tensors are required with a gate, and all are refused without one.
    void check_gate(Activation activation, std::string_view required, bool has_required, bool has_any) const {
        check.that(!is_gated(activation) || has_required, "{} needs {}", to_string(activation), required);
        check.that(is_gated(activation) || !has_any, "tensors of a gate were given, but {} has none",
                   to_string(activation));
    }

    Check check;

private:
    void check_indices(std::string_view name, const TensorView& view) {
        if (view) {
            check.input(name, view);
            check.that(view.axes() == 1 && view.dtype() == DType::i32 && view.is_contiguous(),
                       "{} is {}, but must be a contiguous vector of i32", name, view);
            add(name, view, false);
        }
    }

    void check_form(std::string_view name, const TensorView& view, const Shape& shape, Type type) const {
        check.shape(name, view, shape);
        check.compute_type(name, view);
        if (type == Type::of_a || (type == Type::of_a_or_f32 && view.dtype() != DType::f32)) {
            check.dtype(name, view, dtype_);
        }
    }

    void add(std::string_view name, const TensorView& view, bool written) {
        add_apart(check, views_, {name, &view, written});
    }

    DType dtype_;
    std::vector<CheckedView> views_;
};

using Type = GroupedCall::Type;

// Each validates an epilogue with its d, which is `shape`, and translates it.

GroupedEpilogue checked(GroupedCall& call, const LinearEpilogue& epilogue, const TensorView& b,
                        const TensorView& d, const Shape& shape, const GroupedGemmOptions& options) {
    call.check.that(!epilogue.residual && !epilogue.a_row_sums,
                    "a grouped GEMM takes neither a residual nor a_row_sums");
    call.check.that(!options.clamp, "clamp is set, but the epilogue has no activation");
    call.input("bias", epilogue.bias, {b.size(0), b.size(2)}, Type::compute);
    call.output("d", d, shape, Type::of_a_or_f32);
    return {.d = StackedMatrix(d), .accumulate = options.accumulate, .bias = MatrixRef(epilogue.bias)};
}

GroupedEpilogue checked(GroupedCall& call, const ActivationEpilogue& epilogue, const TensorView& b,
                        const TensorView& d, const Shape& shape, const GroupedGemmOptions& options) {
    validate_clamp(call.check, epilogue.activation, options.clamp);
    call.check_gate(epilogue.activation, "gate_b", static_cast<bool>(epilogue.gate_b),
                    epilogue.gate_b || epilogue.gate_bias || epilogue.gate_pre_activation);
    call.input("gate_b", epilogue.gate_b, b.shape());
    call.input("bias", epilogue.bias, {b.size(0), b.size(2)}, Type::compute);
    call.input("gate_bias", epilogue.gate_bias, {b.size(0), b.size(2)}, Type::compute);
    call.output("pre_activation", epilogue.pre_activation, shape);
    call.output("gate_pre_activation", epilogue.gate_pre_activation, shape);
    call.output("d", d, shape);
    return {.kind = GroupedEpilogue::Kind::activation,
            .activation = {epilogue.activation, options.clamp},
            .d = StackedMatrix(d),
            .bias = MatrixRef(epilogue.bias),
            .gate_bias = MatrixRef(epilogue.gate_bias),
            .z = MatrixRef(epilogue.pre_activation),
            .g = MatrixRef(epilogue.gate_pre_activation)};
}

GroupedEpilogue checked(GroupedCall& call, const ActivationGradientEpilogue& epilogue, const TensorView& b,
                        const TensorView& d, const Shape& shape, const GroupedGemmOptions& options) {
    validate_clamp(call.check, epilogue.activation, options.clamp);
    call.check_gate(epilogue.activation, "gate_pre_activation and gate_gradient",
                    epilogue.gate_pre_activation && epilogue.gate_gradient,
                    epilogue.gate_pre_activation || epilogue.gate_gradient || epilogue.gate_bias_gradient);
    call.check.input("pre_activation", epilogue.pre_activation);
    call.input("pre_activation", epilogue.pre_activation, shape, Type::of_a, d);
    call.input("gate_pre_activation", epilogue.gate_pre_activation, shape, Type::of_a,
               epilogue.gate_gradient);
    call.output("d", d, shape);
    call.output("gate_gradient", epilogue.gate_gradient, shape);
    call.output("activation_output", epilogue.activation_output, shape);
    call.output("bias_gradient", epilogue.bias_gradient, {b.size(0), b.size(2)}, Type::compute);
    call.output("gate_bias_gradient", epilogue.gate_bias_gradient, {b.size(0), b.size(2)}, Type::compute);
    return {.kind = GroupedEpilogue::Kind::gradient,
            .activation = {epilogue.activation, options.clamp},
            .d = StackedMatrix(d),
            .z = MatrixRef(epilogue.pre_activation),
            .g = MatrixRef(epilogue.gate_pre_activation),
            .gate_gradient = MatrixRef(epilogue.gate_gradient),
            .weighted_output = MatrixRef(epilogue.activation_output)};
}

}  // namespace
}  // namespace detail

void grouped_gemm(const TensorView& a, const TensorView& b, const TensorView& offsets, const TensorView& d,
                  Stream& stream, const GroupedGemmOptions& options) {
    using namespace detail;
    const TraceScope scope("grouped_gemm", stream);
    GroupedCall call("grouped_gemm", a, offsets, stream);
    call.check_axes("b", b, 3);
    call.check_axes("d", d, 2);
    call.input("b", b, {offsets.size(0) - 1, a.size(1), b.size(2)});
    const Shape shape{call.gathered_rows("a_rows", options.a_rows, a), b.size(2)};
    call.check.that(!options.accumulate || std::holds_alternative<LinearEpilogue>(options.epilogue),
                    "accumulate needs a LinearEpilogue");
    const GroupedEpilogue epilogue = std::visit(
        [&](const auto& kind) { return checked(call, kind, b, d, shape, options); }, options.epilogue);

    const GroupedMultiplier kernels(stream.device());
    const Groups groups = Groups::from_offsets(offsets, shape[0]);
    const auto* activation = std::get_if<ActivationEpilogue>(&options.epilogue);
    kernels.run(GroupedProduct::by_rows(
                    groups, a.dtype(), GroupedOperand::gathered(a, options.a_rows), Direction::backward, {b},
                    {activation != nullptr ? activation->gate_b : TensorView()}, epilogue),
                stream);
    if (const auto* gradient = std::get_if<ActivationGradientEpilogue>(&options.epilogue)) {
        const bool accumulate = gradient->accumulate_bias_gradients;
        kernels.run(GroupSums::of(groups, GroupedOperand::gathered(d), gradient->bias_gradient, accumulate),
                    stream);
        if (gradient->gate_gradient) {
            kernels.run(GroupSums::of(groups, GroupedOperand::gathered(gradient->gate_gradient),
                                      gradient->gate_bias_gradient, accumulate),
                        stream);
        }
    }
}

void grouped_gemm_along_k(const TensorView& a, const TensorView& b, const TensorView& offsets,
                          const TensorView& d, Stream& stream, const GroupedAlongKOptions& options) {
    using namespace detail;
    const TraceScope scope("grouped_gemm_along_k", stream);
    GroupedCall call("grouped_gemm_along_k", a, offsets, stream);
    call.check_axes("b", b, 2);
    call.check_axes("d", d, 3);
    call.input("b", b, b.shape());
    const std::int64_t k = call.gathered_rows("a_rows", options.a_rows, a);
    const std::int64_t k_of_b = call.gathered_rows("b_rows", options.b_rows, b);
    call.check.that(k == k_of_b, "a gives {} rows and b gives {}, but they must give equally many", k,
                    k_of_b);
    call.output("d", d, {offsets.size(0) - 1, a.size(1), b.size(1)}, Type::of_a_or_f32);

    GroupedMultiplier(stream.device())
        .run(GroupedProduct::along_k(Groups::from_offsets(offsets, k), a.dtype(),
                                     GroupedOperand::gathered(a, options.a_rows),
                                     GroupedOperand::gathered(b, options.b_rows), d, options.accumulate),
             stream);
}

}  // namespace weft

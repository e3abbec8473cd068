#include <utility>

#include <weft/trace_scope.hpp>

#include "layers/common/invariant/rules.hpp"
#include "layers/common/working_input.hpp"
#include "layers/mlp/expansion.hpp"
#include "layers/norm/calls.hpp"

namespace weft {

Saved mlp_forward(const Group& group, const TensorView& x, const MlpTensors& tensors, const TensorView& y,
                  Stream& stream, const ForwardOptions& options) {
    using namespace detail;
    const TraceScope scope(mlp_kind.forward, stream);
    const auto describe = [&](Comparison& comparison) {
        describe_forward(comparison, options);
        describe_mlp(comparison, Pass::forward, tensors);
        comparison.own_tokens(x, split_of(options));
        describe_input(comparison, x, options);
    };
    MlpSizes sizes;
    const Tokens tokens = validate_call(mlp_kind.forward, group, stream, describe, [&] {
        const Check check = check_forward(mlp_kind, group, stream, options);
        Tokens found = Tokens::of_own(check, group, split_of(options), "x", x);
        Operands operands(check, "x", x, &found);
        sizes = check_mlp(operands, Pass::forward, tensors);
        check_invariant_output(check, group, tensors.down, x.dtype(), options, {.weight = "down.weight"});
        check_replaceable_input(operands, x, found.own_shape(sizes.in), y, options);
        WorkingInput::check_quantized_x(check, x, expansions_of(tensors), options);
        check_output(operands, y, found.own_shape(sizes.out), options);
        check_fused_norm(operands, group, y, options, stream);
        return found;
    });

    HiddenState hidden{.activation = tensors.activation,
                       .output = {{tokens.total(), sizes.hidden}, x.dtype(), stream},
                       .weight_only = options.weight_only};
    if (!options.inference && options.recompute < 2) {
        hidden.pre_activations =
            Tensor(pre_activation_shape(tensors.activation, tokens.total(), sizes.hidden), x.dtype(), stream);
    }
    const Expansions expansions = expansions_of(tensors);
    const WorkingInput input = WorkingInput::of_call(x.as_matrix(), expansions, options, stream);
    const WorkingInput activated(hidden.output, {&tensors.down, 1}, options.weight_only, stream);
    const auto gather = gather_pipeline(tokens, input.rows(), options.overlap, stream);
    const WorkingWeights expanding(expansions, x.dtype(), stream);
    const WorkingWeights contracting({&tensors.down, 1}, x.dtype(), stream);
    Expansion expansion(input.operand(gather->buffer()), *gather, tensors, expanding,
                        {tensors.activation, hidden.pre_activations}, hidden.output, options.policy, stream,
                        &activated);
    AdapterProducts down_adapter(Pass::forward, {&tensors.down, 1}, {&activated.rows(), 1}, options.policy,
                                 stream);
    ReducingGemm output(tokens,
                        down_adapter.joining(output_product(activated.operand(activated.rows()),
                                                            contracting[0], tensors.down.bias, y, options)),
                        stream);

    input.quantize(stream);
    gather->start(stream);
    expanding.cast(stream);
    contracting.cast(stream);
    expansion.run(stream);
    gather->finish(stream);
    down_adapter.run(stream);
    output.run(stream);
    output.finish(stream);

    // Only the gradients of down's weight and adapter read the activation's output.
    if (options.recompute > 0 || !any_weight_gradient({&tensors.down, 1})) {
        hidden.output = {};
    }
    return with_fused_norm(save(mlp_kind, tokens, x, options, std::move(hidden)), y, options);
}

}  // namespace weft

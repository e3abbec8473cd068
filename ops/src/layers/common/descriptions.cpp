#include "layers/common/descriptions.hpp"

#include <string>

#include "layers/common/layer_state.hpp"
#include "layers/common/weight_formats.hpp"

namespace weft::detail {
namespace {

/// Whether it is there, and its type.
void describe_tensor(Comparison& comparison, const std::string& name, const TensorView& view) {
    comparison.add(view ? fmt::format("{} in {}", name, view.dtype()) : "no " + name);
}

}  // namespace

void describe_forward(Comparison& comparison, const ForwardOptions& options) {
    comparison.option("sequence_parallel", options.sequence_parallel);
    comparison.add_options(split_of(options));
    comparison.add_options(options.overlap, options.partial_sums, options.policy);
    comparison.option("recompute", options.recompute);
    comparison.option("inference", options.inference);
    comparison.option("skip_bias_add", options.skip_bias_add);
    comparison.option("weight_only", options.weight_only);
    comparison.presence("norm", options.norm.has_value());
    if (options.norm) {
        if (options.norm->owner != nullptr) {
            comparison.set_place(" in the norm");
            options.norm->owner->describe(comparison);
            comparison.set_place({});
        }
        describe_norm(comparison, Pass::forward, options.norm->tensors);
    }
    describe_tokens(comparison, "residual", options.residual, spread_of(options));
}

void describe_backward(Comparison& comparison, const BackwardCall& call, const BackwardOptions& options,
                       std::string_view name, const TensorView& dx) {
    comparison.option("accumulate", options.accumulate);
    comparison.add_options(call.overlap, call.partial_sums, call.policy);
    comparison.presence(name, static_cast<bool>(dx));
    comparison.presence("recomputed x", static_cast<bool>(options.x));
    comparison.presence("residual_gradient", static_cast<bool>(options.residual_gradient));
    comparison.add(fmt::format("the Saved of a forward {} sequence_parallel",
                               call.tokens.spread() == Spread::scattered ? "with" : "without"));
}

void describe_layer_backward(Comparison& comparison, const BackwardCall& call, const BackwardOptions& options,
                             const TensorView& dx) {
    describe_backward(comparison, call, options, "dx", dx);
    comparison.add("the Saved of the tokens " + sizes_of(call.tokens.partition()));
}

void describe_input(Comparison& comparison, const TensorView& x, const ForwardOptions& options) {
    comparison.own_tokens(x, spread_of(options));
    describe_tokens(comparison, "x", x, spread_of(options));
    // Inference on repeated tokens only repeats work.
    if (options.sequence_parallel && !options.inference && !options.token_partition) {
        comparison.distinct_tokens(x);
    }
}

void describe_tokens(Comparison& comparison, std::string_view name, const TensorView& view, Spread spread) {
    if (spread == Spread::replicated) {
        comparison.same_values(name, view, "without sequence_parallel, every rank must hold the same tokens");
    } else {
        comparison.presence(name, static_cast<bool>(view));
    }
}

void describe_linear(Comparison& comparison, Pass pass, Parallel parallel, std::string_view prefix,
                     const LinearTensors& linear) {
    const auto named = [&](const char* name) { return std::string(prefix) + name; };
    const bool is_row = parallel == Parallel::row;
    describe_tensor(comparison, named("weight"), linear.weight);
    comparison.add(fmt::format("{}weight of {} {} features", prefix,
                               linear.weight.axes() >= 2 ? weight_shape(linear)[is_row ? 0 : 1] : 0,
                               is_row ? "output" : "input"));
    // Ranks may have cut the blocks to different sizes.
    comparison.add(named("weight ") + describe(refined(linear.format, is_row ? 1 : 0, 1)));
    describe_tensor(comparison, named("bias"), linear.bias);
    comparison.add(linear.replicas ? named("replicas ") + sizes_of(*linear.replicas)
                                   : "no " + named("replicas"));
    comparison.add(linear.lora_a.axes() == 2 ? fmt::format("{}adapter of rank {} and scale {}", prefix,
                                                           linear.lora_a.size(0), linear.lora_scale)
                                             : "no " + named("adapter"));
    if (pass == Pass::forward) {
        comparison.same_values(named(is_row ? "lora_b" : "lora_a"), is_row ? linear.lora_b : linear.lora_a);
    }
    if (pass == Pass::backward) {
        describe_tensor(comparison, named("lora_a_gradient"), linear.lora_a_gradient);
        describe_tensor(comparison, named("lora_b_gradient"), linear.lora_b_gradient);
        describe_tensor(comparison, named("weight_gradient"), linear.weight_gradient);
        describe_tensor(comparison, named("bias_gradient"), linear.bias_gradient);
    } else if (is_row) {
        comparison.same_values(named("bias"), linear.bias);
    }
}

void describe_norm_kind(Comparison& comparison, NormKind kind, float epsilon, bool zero_centered) {
    comparison.add(kind == NormKind::layer ? "a LayerNorm" : "an RMSNorm");
    comparison.option("epsilon", epsilon);
    comparison.option("zero_centered", zero_centered);
}

void describe_norm(Comparison& comparison, Pass pass, const NormTensors& tensors) {
    describe_norm_kind(comparison, tensors.kind, tensors.epsilon, tensors.zero_centered);
    comparison.same_values("norm weight", tensors.weight);
    if (pass == Pass::forward) {
        comparison.same_values("norm bias", tensors.bias);
    } else {
        describe_tensor(comparison, "weight_gradient", tensors.weight_gradient);
        describe_tensor(comparison, "bias_gradient", tensors.bias_gradient);
    }
}

}  // namespace weft::detail

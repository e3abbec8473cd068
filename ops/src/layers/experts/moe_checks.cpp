#include "layers/experts/moe_checks.hpp"

#include <cmath>
#include <string>

#include "gemm/grouped/validate_clamp.hpp"
#include "kernels/routing/choice.hpp"
#include "layers/common/invariant/rules.hpp"
#include "layers/common/weight_formats.hpp"
#include "layers/mlp/mlp_names.hpp"

namespace weft::detail {
namespace {

void check_map(Operands& operands, Pass pass, const LinearTensors& linear, const Shape& shape,
               const PrefixedNames& names) {
    check_linear(operands, pass, linear, shape, names.names);
    check_unreplicated(operands.check(), linear, names.names);
}

/// `up` is the shape of that weight, with or without an axis of experts.
void check_experts(Operands& operands, Pass pass, const ExpertTensors& experts, Activation activation,
                   const Shape& up, const MlpNames& names) {
    check_map(operands, pass, experts.up, up, names.up);
    check_map(operands, pass, experts.down, up.with(-2, up[-1]).with(-1, up[-2]), names.down);
    if (is_gated(activation)) {
        check_map(operands, pass, experts.gate, up, names.gate);
    } else {
        check_no_gate(operands.check(), experts.gate, activation);
    }
}

void check_router(Operands& operands, Pass pass, const LinearTensors& router, const Shape& shape,
                  const PrefixedNames& names) {
    if (has_any_tensor(router)) {
        operands.check().that(!is_quantized(router.format), "{} cannot be quantised", names.names.weight);
        check_map(operands, pass, router, shape, names);
    }
}

void describe_experts(Comparison& comparison, Pass pass, const std::string& prefix,
                      const ExpertTensors& experts, bool share_down_bias) {
    describe_linear(comparison, pass, Parallel::column, prefix + "up.", experts.up);
    describe_linear(comparison, pass, Parallel::column, prefix + "gate.", experts.gate);
    describe_linear(comparison, pass, share_down_bias ? Parallel::row : Parallel::column, prefix + "down.",
                    experts.down);
}

void describe_router(Comparison& comparison, Pass pass, const std::string& prefix,
                     const LinearTensors& router) {
    describe_linear(comparison, pass, Parallel::row, prefix, router);
    if (pass == Pass::forward) {
        comparison.same_values(prefix + "weight", router.weight);
    }
}

}  // namespace

void check_rule(const Check& check, const RoutingRule& rule, ExpertSplit split) {
    check.that(rule.experts > 0 && rule.experts <= 1 << 24,
               "routing.experts is {}, but must be from 1 to 2^24", rule.experts);
    check.that(rule.top_k > 0 && rule.top_k <= rule.experts,
               "routing.top_k is {}, but must be from 1 to the {} experts", rule.top_k, rule.experts);
    check.that(rule.scoring <= Scoring::sigmoid, "{} is not a Scoring", static_cast<int>(rule.scoring));
    check.that(split <= ExpertSplit::hidden, "{} is not an ExpertSplit", static_cast<int>(split));
    check.that(std::isfinite(rule.scale), "routing.scale is {}, but must be finite", rule.scale);
    check.that(rule.groups > 0 && rule.groups <= most_expert_groups && rule.experts % rule.groups == 0,
               "routing.groups is {}, but must divide the {} experts, and be at most {}", rule.groups,
               rule.experts, most_expert_groups);
    check.that(rule.top_groups > 0 && rule.top_groups <= rule.groups,
               "routing.top_groups is {}, but must be from 1 to the {} groups", rule.top_groups, rule.groups);
    const std::int64_t size = rule.experts / rule.groups;
    check.that(rule.top_groups == rule.groups || size >= 2,
               "a group is rated by its two best experts, but each of the {} has one", rule.groups);
    check.that(rule.top_k <= rule.top_groups * size,
               "routing.top_k is {}, but routing.top_groups leaves only {} experts to choose from",
               rule.top_k, rule.top_groups * size);
}

Partition expert_partition(const Group& group, std::int64_t experts, bool whole_slices) {
    return whole_slices ? partition_in_slices(experts, group.size(), 1)
                        : Partition::balanced(experts, group.size());
}

Range held_experts(const Group& group, std::int64_t experts, ExpertSplit split, bool whole_slices) {
    return split == ExpertSplit::hidden ? Range{0, experts}
                                        : expert_partition(group, experts, whole_slices).range(group.rank());
}

MoeSizes check_moe(Operands& operands, Pass pass, const Group& group, const MoeTensors& tensors) {
    static const MlpNames routed("");
    static const MlpNames shared("shared.");
    static const PrefixedNames router("router.");
    static const PrefixedNames shared_router("shared.router.");
    const Check& check = operands.check();
    check_rule(check, tensors.routing, tensors.split);
    validate_clamp(check, tensors.activation, tensors.clamp);
    if (tensors.whole_slices) {
        check_slice_ranks(check, "whole_slices", group.size());
    }

    const Range held = held_experts(group, tensors.routing.experts, tensors.split, tensors.whole_slices);
    const TensorView& up = tensors.experts.up.weight;
    check.input("up.weight", up);
    check.that(up.axes() == 3 && up.size(0) == held.size(),
               "up.weight is {}, but must be [experts, hidden, features] for this rank's experts, {} of {}",
               up, held, tensors.routing.experts);
    const Shape shape = weight_shape(tensors.experts.up);
    MoeSizes sizes{.features = shape[1],
                   .experts = held,
                   .hidden = shape[0],
                   .has_shared_router = has_any_tensor(tensors.shared_router),
                   .whole_slices = tensors.whole_slices};
    check_experts(operands, pass, tensors.experts, tensors.activation,
                  {held.size(), sizes.hidden, sizes.features}, routed);

    if (has_any_tensor(tensors.shared.up) || has_any_tensor(tensors.shared.gate) ||
        has_any_tensor(tensors.shared.down) || sizes.has_shared_router) {
        sizes.shared_hidden = checked_shape(operands, tensors.shared.up, shared.up.names)[0];
        check_experts(operands, pass, tensors.shared, tensors.activation,
                      {*sizes.shared_hidden, sizes.features}, shared);
    }
    check_router(operands, pass, tensors.router, {tensors.routing.experts, sizes.features}, router);
    check_router(operands, pass, tensors.shared_router, {1, sizes.features}, shared_router);
    operands.parameter("choice_bias", tensors.choice_bias, {tensors.routing.experts});
    return sizes;
}

void check_slot_output(Operands& operands, std::string_view name, const TensorView& view,
                       const Shape& shape) {
    if (view) {
        operands.of_any_type(name, view, shape, true);
        operands.check().compute_type(name, view);
    }
}

void check_routing(Operands& operands, const Tokens& tokens, const MoeTensors& tensors,
                   const Routing& routing) {
    const Check& check = operands.check();
    const RoutingRule& rule = tensors.routing;
    check.that(tokens.total() <= INT32_MAX / rule.top_k,
               "{} tokens with {} experts each are past the limit of 2^31 - 1 assignments", tokens.total(),
               rule.top_k);
    check.that(routing.ids || !routing.weights,
               "routing.weights is given, but not the ids that they belong to");
    check.that(tensors.router.weight || routing.weights,
               "there is no router, so routing.ids and routing.weights must be given");
    check.that(!routing.auxiliary_loss || !routing.weights,
               "routing.auxiliary_loss comes from the router, which routing.weights replaces");

    const Shape slots = tokens.own_shape(rule.top_k);
    operands.of_any_type("routing.ids", routing.ids, slots, false);
    operands.of_any_type("routing.weights", routing.weights, slots, false);
    operands.of_any_type("routing.chosen_ids", routing.chosen_ids, slots, true);
    check_slot_output(operands, "routing.chosen_weights", routing.chosen_weights, slots);
    operands.of_any_type("routing.loads", routing.loads, {rule.experts}, true);
    check_id_type(check, "routing.ids", routing.ids);
    check_id_type(check, "routing.chosen_ids", routing.chosen_ids);
    check_id_type(check, "routing.loads", routing.loads);
    if (routing.weights) {
        check.compute_type("routing.weights", routing.weights);
    }
    if (routing.auxiliary_loss) {
        check.scalar("routing.auxiliary_loss", routing.auxiliary_loss);
        operands.of_any_type("routing.auxiliary_loss", routing.auxiliary_loss, routing.auxiliary_loss.shape(),
                             true);
    }
}

std::string describe_formulas(const RoutingRule& rule, Activation activation,
                              const std::optional<SwigluClamp>& clamp) {
    return fmt::format(
        "the top {} of {} experts by {} in {} of {} groups, {}normalised and scaled by {}, with {}{}",
        rule.top_k, rule.experts, rule.scoring == Scoring::softmax ? "softmax" : "sigmoid", rule.top_groups,
        rule.groups, rule.normalize ? "" : "not ", rule.scale, to_string(activation),
        clamp ? fmt::format(" clamped by ({}, {}, {})", clamp->limit, clamp->alpha, clamp->up_offset) : "");
}

void describe_split(Comparison& comparison, ExpertSplit split) {
    comparison.option("split", split == ExpertSplit::experts ? "experts" : "hidden");
}

void describe_moe(Comparison& comparison, Pass pass, const MoeTensors& tensors) {
    comparison.add(describe_formulas(tensors.routing, tensors.activation, tensors.clamp));
    describe_split(comparison, tensors.split);
    comparison.option("whole_slices", tensors.whole_slices);
    describe_experts(comparison, pass, "", tensors.experts, tensors.split == ExpertSplit::hidden);
    describe_experts(comparison, pass, "shared.", tensors.shared, true);
    describe_router(comparison, pass, "router.", tensors.router);
    describe_router(comparison, pass, "shared.router.", tensors.shared_router);
    if (pass == Pass::forward) {
        comparison.same_values("choice_bias", tensors.choice_bias);
    }
}

void describe_routing(Comparison& comparison, const Routing& routing, Spread spread) {
    describe_tokens(comparison, "routing.ids", routing.ids, spread);
    describe_tokens(comparison, "routing.weights", routing.weights, spread);
    comparison.presence("routing.auxiliary_loss", static_cast<bool>(routing.auxiliary_loss));
}

}  // namespace weft::detail

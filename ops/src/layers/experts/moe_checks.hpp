#pragma once

// The validation of a mixture of experts, and what the checking mode compares of it.

#include <weft/moe.hpp>

#include "layers/common/descriptions.hpp"

namespace weft::detail {

constexpr LayerKind moe_kind{"MoE forward", "MoE backward"};

/// This rank's part of a layer.
struct MoeSizes {
    std::int64_t features = 0;
    Range experts{};
    std::int64_t hidden = 0;
    std::optional<std::int64_t> shared_hidden{};
    bool has_shared_router = false;
    bool whole_slices = false;  ///< As in MoeTensors.

    friend bool operator==(const MoeSizes&, const MoeSizes&) = default;
};

void check_rule(const Check& check, const RoutingRule& rule, ExpertSplit split);
/// Under ExpertSplit::experts.
Partition expert_partition(const Group& group, std::int64_t experts, bool whole_slices);
Range held_experts(const Group& group, std::int64_t experts, ExpertSplit split, bool whole_slices);

MoeSizes check_moe(Operands& operands, Pass pass, const Group& group, const MoeTensors& tensors);
void check_routing(Operands& operands, const Tokens& tokens, const MoeTensors& tensors,
                   const Routing& routing);
/// Validates an optional output that has a value for each slot of this rank's tokens.
void check_slot_output(Operands& operands, std::string_view name, const TensorView& view, const Shape& shape);

/// Equal only for layers that compute alike.
std::string describe_formulas(const RoutingRule& rule, Activation activation,
                              const std::optional<SwigluClamp>& clamp);
void describe_split(Comparison& comparison, ExpertSplit split);
void describe_moe(Comparison& comparison, Pass pass, const MoeTensors& tensors);
void describe_routing(Comparison& comparison, const Routing& routing, Spread spread);

}  // namespace weft::detail

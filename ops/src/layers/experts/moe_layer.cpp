#include <numeric>
#include <utility>

#include <weft/moe.hpp>

#include "gemm/grouped/validate_clamp.hpp"
#include "layers/common/invariant/rules.hpp"
#include "layers/common/layer_state.hpp"
#include "layers/common/weight_formats.hpp"
#include "layers/experts/moe_checks.hpp"

namespace weft {
namespace detail {
namespace {

void check_options(const Check& check, const MoeOptions& options) {
    check.that(options.features > 0, "features is {}, but must be positive", options.features);
    check.that(options.shared_hidden_features >= 0, "shared_hidden_features is {}, but cannot be negative",
               options.shared_hidden_features);
    check_rule(check, options.routing, options.split);
    validate_clamp(check, options.activation, options.clamp);
    check.that(options.router || (!options.router_bias && !options.choice_bias),
               "router_bias or choice_bias is set, but there is no router");
    check.that(!options.shared_router || options.shared_hidden_features > 0,
               "shared_router is set, but shared_hidden_features is 0");
}

LinearSpec router_spec(const Group& group, std::string prefix, const Shape& shape, bool bias, bool is_f32) {
    LinearSpec spec = row_spec(group, std::move(prefix), shape, {0, shape[1]}, bias);
    spec.weight = on_every_rank(spec.weight, group);
    spec.is_f32 = is_f32;
    return spec;
}

/// Adds up and the gate, then down, of the routed experts or the shared one.
void add_experts(const Check& check, const Group& group, const MoeOptions& options, bool is_shared,
                 std::vector<LinearBlock>& blocks) {
    const std::size_t each = is_gated(options.activation) ? 3 : 2;
    const auto format = [&](std::size_t index) {
        return format_of(check, options.parameters.formats, (is_shared ? each : 0) + index,
                         options.shared_hidden_features > 0 ? 2 * each : each);
    };
    const WeightFormat up = format(0);
    const WeightFormat gate = format(each - 2);
    const WeightFormat down = format(each - 1);

    // A rank that holds whole experts holds them as it would alone.
    const bool is_whole = !is_shared && options.split == ExpertSplit::experts;
    const Group sharers = is_whole ? Group::alone(group.device()) : group;
    const std::int64_t total = is_shared ? options.shared_hidden_features : options.hidden_features;
    const bool whole_slices = options.parameters.whole_slices;
    const Partition split =
        split_features(check, sharers, is_shared ? "shared_hidden_features" : "hidden_features", total,
                       {is_whole ? 1 : options.multiple_of,
                        std::lcm(std::lcm(cut_unit(up, 0), cut_unit(gate, 0)), cut_unit(down, 1)),
                        whole_slices && !is_whole});
    const Range hidden = split.range(sharers.rank());

    const std::string prefix = is_shared ? "shared." : "";
    const bool bias = !is_shared && options.expert_bias;
    const std::int64_t experts = options.routing.experts;
    const auto add = [&](LinearSpec spec) {
        if (!is_shared) {
            spec.stack =
                Shard::along({experts}, 0, held_experts(group, experts, options.split, whole_slices));
            spec.cut_axis = is_whole ? -1 : spec.cut_axis;
        }
        blocks.push_back({std::move(spec)});
    };
    const Shape shape{total, options.features};
    add(column_spec(prefix + "up.", shape, hidden, bias, up));
    if (is_gated(options.activation)) {
        add(column_spec(prefix + "gate.", shape, hidden, bias, gate));
    }
    LinearSpec contraction =
        row_spec(sharers, prefix + "down.", {options.features, total}, hidden, bias, down);
    contraction.sliced_features = is_whole ? 0 : sliced_features_of(split);
    add(std::move(contraction));
}

void describe_options(Comparison& comparison, const MoeOptions& options) {
    comparison.option("features", options.features);
    comparison.option("hidden_features", options.hidden_features);
    comparison.add(describe_formulas(options.routing, options.activation, options.clamp));
    describe_split(comparison, options.split);
    comparison.option("expert_bias", options.expert_bias);
    comparison.option("router", options.router);
    comparison.option("f32_router", options.f32_router);
    comparison.option("router_bias", options.router_bias);
    comparison.option("choice_bias", options.choice_bias);
    comparison.option("shared_hidden_features", options.shared_hidden_features);
    comparison.option("shared_router", options.shared_router);
    comparison.option("multiple_of", options.multiple_of);
}

/// moe_tensors_of() and load_moe() read the linear maps back in this order.
std::unique_ptr<LayerState> make_moe_state(const Group& group, const MoeOptions& options) {
    const Check check("ParallelMoe", group.device());
    check_options(check, options);
    if (options.parameters.whole_slices) {
        check_slice_ranks(check, "parameters.whole_slices", group.size());
    }
    std::vector<LinearBlock> blocks;
    add_experts(check, group, options, false, blocks);
    if (options.shared_hidden_features > 0) {
        add_experts(check, group, options, true, blocks);
    }
    if (options.router) {
        blocks.push_back({router_spec(group, "router.", {options.routing.experts, options.features},
                                      options.router_bias, options.f32_router)});
    }
    if (options.choice_bias) {
        blocks.push_back({{.prefix = "router.choice_",
                           .bias = on_every_rank(Shard::whole({options.routing.experts}), group),
                           .is_lone_bias = true}});
    }
    if (options.shared_router) {
        blocks.push_back(
            {router_spec(group, "shared.router.", {1, options.features}, false, options.f32_router)});
    }
    return std::make_unique<LayerState>(
        check, moe_kind, group, options.dtype, blocks, options.parameters,
        [options](Comparison& comparison) { describe_options(comparison, options); });
}

MoeTensors moe_tensors_of(const LayerState& state, const MoeOptions& options) {
    auto next = state.linears().begin();
    const auto take = [&](bool is_there) { return is_there ? *next++ : LinearTensors(); };
    const auto take_experts = [&](bool are_there) {
        return ExpertTensors{take(are_there), take(are_there && is_gated(options.activation)),
                             take(are_there)};
    };
    MoeTensors tensors{.routing = options.routing,
                       .split = options.split,
                       .activation = options.activation,
                       .clamp = options.clamp,
                       .whole_slices = options.parameters.whole_slices};
    tensors.experts = take_experts(true);
    tensors.shared = take_experts(options.shared_hidden_features > 0);
    tensors.router = take(options.router);
    tensors.choice_bias = take(options.choice_bias).bias;
    tensors.shared_router = take(options.shared_router);
    return tensors;
}

}  // namespace
}  // namespace detail

ParallelMoe::ParallelMoe(const Group& group, const MoeOptions& options)
    : Layer(detail::make_moe_state(group, options)), options_(options) {}

Saved ParallelMoe::forward(const TensorView& x, const TensorView& y, Stream& stream,
                           const ForwardOptions& options, const Routing& routing) {
    state().begin_forward(x, stream);
    return state().adopt(
        moe_forward(group(), x, detail::moe_tensors_of(state(), options_), y, stream, options, routing));
}

void ParallelMoe::backward(Saved&& saved, const TensorView& dy, const TensorView& dx, Stream& stream,
                           const BackwardOptions& options, const RoutingGradients& routing) {
    state().begin_backward(saved, stream);
    moe_backward(std::move(saved), detail::moe_tensors_of(state(), options_), dy, dx, stream, options,
                 routing);
}

}  // namespace weft

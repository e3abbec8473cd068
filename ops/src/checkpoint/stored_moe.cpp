// Finding a layer's mixture of experts among a checkpoint's tensors, and loading it.

#include <algorithm>
#include <set>
#include <vector>

#include <weft/checkpoint.hpp>

#include "checkpoint/moe_config.hpp"
#include "checkpoint/stored_weight.hpp"
#include "layers/common/layer_state.hpp"
#include "layers/common/weights.hpp"
#include "layers/experts/moe_checks.hpp"

namespace weft {
namespace detail {

/// One layer's mixture, with each of its tensors checked against the config.
class StoredMoe {
public:
    StoredMoe(const CheckpointState& state, int layer) : state_(state), check_(state.check()) {
        const std::string block = state.block_prefix(layer);
        const std::optional<MoeConfig> config = moe_config_of(state, layer);
        check_.that(config.has_value(), "layer {} of this {} model has no experts, but a dense MLP", layer,
                    state.model_type);
        config_ = *config;
        options = config_.options;
        try {
            check_rule(Check("config.json"), options.routing, options.split);
        } catch (const InvalidArgument& error) {
            check_.fail<FileError>("{}", error.what());
        }
        prefix_ =
            block + (state.names.under(block + "block_sparse_moe.").empty() ? "mlp." : "block_sparse_moe.");

        StoredWeight router(state, prefix_ + std::string(config_.router));
        options.features = state.mlp.width.value_or(router.shape()[1]);
        find_routed_experts();
        if (options.shared_hidden_features > 0) {
            for (StoredWeight& weight : separate(prefix_ + std::string(config_.shared) + ".",
                                                 options.shared_hidden_features, false)) {
                linears.push_back({std::move(weight)});
            }
        }
        choose_formats();
        options.f32_router = options.dtype != DType::f32 && !is_quantized(router.format()) &&
                             router.working_type() == DType::f32;
        linears.push_back(
            {checked(std::move(router), {options.routing.experts, options.features}, options.router_bias)});
        find_choice_bias();
        if (options.shared_router) {
            linears.push_back(
                {checked({state, prefix_ + "shared_expert_gate"}, {1, options.features}, false)});
        }
        refuse_strays(block);
    }

    MoeOptions options;
    /// In the order of a ParallelMoe's linear maps: the weight of every expert, a single one, or for the
    /// choice bias none.
    std::vector<std::vector<StoredWeight>> linears;
    std::string choice_bias;

private:
    using Projections = std::array<StoredWeight, 3>;  // Up, the gate and down.

    StoredWeight checked(StoredWeight weight, const Shape& shape, bool bias) {
        weight.require_shape(shape);
        weight.require_bias(bias, "mlp_bias");
        used_.insert(weight.tensor_names().begin(), weight.tensor_names().end());
        return weight;
    }

    Projections separate(const std::string& module, std::int64_t hidden, bool bias) {
        const bool is_numbered = StoredWeight::exists(state_, module + "w1");
        const auto find = [&](const char* numbered, const char* named, const Shape& shape) {
            return checked({state_, module + (is_numbered ? numbered : named)}, shape, bias);
        };
        return {find("w3", "up_proj", {hidden, options.features}),
                find("w1", "gate_proj", {hidden, options.features}),
                find("w2", "down_proj", {options.features, hidden})};
    }

    Projections stacked(std::int64_t expert) {
        const std::int64_t hidden = options.hidden_features;
        const auto find = [&](const char* name, const Shape& shape) {
            const WeightLayout layout = config_.is_interleaved ? WeightLayout::in_out : WeightLayout::out_in;
            StoredWeight weight(state_, prefix_ + name, {.index = expert, .layout = layout});
            check_.that<FileError>(weight.stack_size() == options.routing.experts,
                                   "tensor '{}' stacks {} experts, but config.json implies {}",
                                   weight.tensor_names().front(), weight.stack_size(),
                                   options.routing.experts);
            return checked(std::move(weight), shape, options.expert_bias);
        };
        const StoredWeight both = find("experts.gate_up_proj", {2 * hidden, options.features});
        const StoredWeight down = find("experts.down_proj", {options.features, hidden});
        if (config_.is_interleaved) {
            return {both.rows({1, 2 * hidden}, true), both.rows({0, 2 * hidden}, true), down};
        }
        return {both.rows({hidden, 2 * hidden}), both.rows({0, hidden}), down};
    }

    void find_routed_experts() {
        const bool is_stacked = StoredWeight::exists(state_, prefix_ + "experts.gate_up_proj");
        linears.resize(3);
        for (std::int64_t expert = 0; expert < options.routing.experts; ++expert) {
            auto linear = linears.begin();
            for (StoredWeight& weight : is_stacked ? stacked(expert)
                                                   : separate(fmt::format("{}experts.{}.", prefix_, expert),
                                                              options.hidden_features, options.expert_bias)) {
                linear++->push_back(std::move(weight));
            }
        }
    }

    /// A projection whose experts differ in their formats is held dequantised.
    void choose_formats() {
        std::vector<StoredWeight> firsts;
        firsts.reserve(linears.size());
        for (const std::vector<StoredWeight>& experts : linears) {
            firsts.push_back(experts.front());
        }
        options.dtype = working_type_of(firsts);
        options.parameters = parameter_options_of(firsts);
        for (std::size_t index = 0; index < options.parameters.formats.size(); ++index) {
            WeightFormat& format = options.parameters.formats[index];
            if (std::ranges::any_of(linears[index],
                                    [&](const StoredWeight& weight) { return weight.format() != format; })) {
                format = {};
            }
        }
    }

    void find_choice_bias() {
        const std::string name = prefix_ + std::string(config_.router) + ".e_score_correction_bias";
        if (!options.choice_bias) {
            if (const std::string* stray = state_.names.find(name, check_)) {
                used_.erase(*stray);
            }
            return;
        }
        choice_bias = state_.stored_name(name);
        const Shape shape = state_.tensors.shape(choice_bias);
        check_.that<FileError>(shape == Shape{options.routing.experts},
                               "tensor '{}' has shape {}, but config.json implies {} experts", choice_bias,
                               shape, options.routing.experts);
        linears.emplace_back();
    }

    void refuse_strays(const std::string& block) const {
        for (const char* module : {"mlp.", "block_sparse_moe."}) {
            for (const std::string& name : state_.names.under(block + module)) {
                // Without shared experts, transformers saves empty weights for them.
                check_.that<FileError>(
                    used_.contains(name) || state_.tensors.shape(name).element_count() == 0,
                    "tensor '{}' has no place in the mixture of experts that config.json describes", name);
            }
        }
    }

    const CheckpointState& state_;
    Check check_;
    MoeConfig config_;
    std::string prefix_;
    std::set<std::string> used_;
};

namespace {

std::shared_ptr<const StoredMoe> find_moe(const CheckpointState& state, int layer) {
    CheckpointState::LastMoe& last = state.last_moe;
    const std::lock_guard lock(last.mutex);
    if (!last.stored || last.layer != layer) {
        last.stored = std::make_shared<const StoredMoe>(state, layer);
        last.layer = layer;
    }
    return last.stored;
}

/// All that decides what a layer computes.
std::string describe_computation(const MoeOptions& options) {
    return fmt::format("{} -> {}, {} shared, {}{}{}{}{}{}", options.features, options.hidden_features,
                       options.shared_hidden_features,
                       describe_formulas(options.routing, options.activation, options.clamp),
                       options.expert_bias ? ", expert_bias" : "", options.router ? "" : ", no router",
                       options.router_bias ? ", router_bias" : "", options.choice_bias ? ", choice_bias" : "",
                       options.shared_router ? ", shared_router" : "");
}

}  // namespace
}  // namespace detail

bool Checkpoint::has_experts(int layer) const {
    state_->block_prefix(layer);  // Refuses a layer that the model does not have.
    return detail::moe_config_of(*state_, layer).has_value();
}

MoeOptions Checkpoint::moe_options(int layer) const {
    return detail::find_moe(*state_, layer)->options;
}

void load_moe(const ParallelMoe& moe, const Checkpoint& checkpoint, int layer, Stream& stream) {
    using namespace detail;
    const Check check("load_moe", stream.device());
    const auto found = find_moe(checkpoint.state(), layer);
    const StoredMoe& stored = *found;
    const std::string own = describe_computation(moe.options());
    const std::string theirs = describe_computation(stored.options);
    check.that(own == theirs, "the mixture is ({}), but layer {} of the checkpoint is ({})", own, layer,
               theirs);
    for (const Parameter& parameter : moe.parameters()) {
        check.output(parameter.name, parameter.value);
    }
    const LayerState& state = moe.state();
    for (std::size_t index = 0; index < stored.linears.size(); ++index) {
        for (const StoredWeight& weight : stored.linears[index]) {
            weight.check_loadable(check, state.linears()[index].format);
        }
    }

    const Range held = held_experts(moe.group(), moe.options().routing.experts, moe.options().split,
                                    moe.options().parameters.whole_slices);
    for (std::size_t index = 0; index < stored.linears.size(); ++index) {
        const std::vector<StoredWeight>& weights = stored.linears[index];
        const LinearTensors& linear = state.linears()[index];
        if (weights.empty()) {
            load_parameter(moe.parameter("router.choice_bias"), checkpoint.tensors(), stored.choice_bias,
                           stream);
        } else if (linear.weight.axes() == 2) {
            weights.front().load(check, state.weight_shard(index), linear, stream);
        } else {
            for (std::int64_t expert = held.begin; expert < held.end; ++expert) {
                weights[expert].load(check, state.weight_shard(index), unstacked(linear, expert - held.begin),
                                     stream);
            }
        }
    }
}

}  // namespace weft

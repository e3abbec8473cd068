#include <algorithm>
#include <vector>

#include <weft/checkpoint.hpp>

#include "check.hpp"
#include "checkpoint/model_config.hpp"

namespace weft {

struct detail::CheckpointState {
    std::filesystem::path folder;
    ModelConfig config;
    SafetensorsReader tensors;
};

namespace {

using detail::Check;
using detail::CheckpointState;

struct StoredParameter {
    std::string parameter;  // "up.weight"
    std::string tensor;     // "h.3.mlp.c_fc.weight"
    Shape shape;            // As stored.
};

// One layer's MLP, with each of its tensors checked against the config.
struct StoredMlp {
    MlpOptions options;
    std::vector<StoredParameter> parameters;
};

std::shared_ptr<CheckpointState> open_folder(const std::filesystem::path& folder) {
    std::error_code error;
    const auto status = std::filesystem::status(folder, error);
    const Check check(folder.native());
    check.that<FileError>(!error, "cannot open the model's folder: {}", error.message());
    check.that<FileError>(std::filesystem::is_directory(status),
                          "not a folder: name the one that holds the model's config.json");
    return std::make_shared<CheckpointState>(CheckpointState{
        folder, detail::read_model_config(folder / "config.json"), SafetensorsReader(folder)});
}

std::vector<std::string> names_under(const SafetensorsReader& tensors, const std::string& prefix) {
    std::vector<std::string> names = tensors.names();
    std::erase_if(names, [&prefix](const std::string& name) { return !name.starts_with(prefix); });
    return names;
}

// "model.layers.3.mlp." or "layers.3.mlp.", whichever the tensors use.
std::string mlp_prefix(const CheckpointState& state, int layer, const Check& check) {
    const auto& layers = state.config.layers;
    check.that(layer >= 0, "there is no layer {}: they count from 0", layer);
    check.that(!layers || layer < *layers, "there is no layer {}: the model's layers are 0 to {}", layer,
               layers.value_or(0) - 1);

    const std::string bare = fmt::format("{}.{}.mlp.", state.config.naming.blocks, layer);
    const std::string rooted = std::string(state.config.naming.root) + bare;
    const bool has_bare = !names_under(state.tensors, bare).empty();
    const bool has_rooted = !names_under(state.tensors, rooted).empty();
    check.that<FileError>(has_bare || has_rooted, "layer {} is missing: no tensor starts with '{}' or '{}'",
                          layer, rooted, bare);
    check.that<FileError>(has_bare != has_rooted, "layer {} is ambiguous: it is under both '{}' and '{}'",
                          layer, rooted, bare);
    return has_bare ? bare : rooted;
}

// Quantised weights may keep the usual names, and would then load as wrong numbers.
void refuse_quantised(const SafetensorsReader& tensors, const std::string& prefix, const Check& check) {
    for (const std::string& name : names_under(tensors, prefix)) {
        check.that<FileError>(is_floating_point(tensors.dtype(name)) && !is_fp8(tensors.dtype(name)),
                              "the model is quantised ('{}' is {}): Weft needs F32, F16 or BF16 weights",
                              name, tensors.dtype(name));
    }
}

MlpOptions options_of(const CheckpointState& state, const std::string& prefix, const Check& check) {
    const detail::ModelConfig& config = state.config;
    const std::string up = fmt::format("{}{}.weight", prefix, config.naming.up);
    const Shape shape = state.tensors.shape(up);
    check.that<FileError>(shape.axes() == 2 && shape.element_count() > 0,
                          "tensor '{}' has shape {}, but a matrix is needed", up, shape);
    const int in_axis = config.naming.layout == WeightLayout::in_out ? 0 : 1;
    const std::int64_t width = config.width.value_or(shape[in_axis]);
    const DType dtype = state.tensors.dtype(up);
    return {.in_features = width,
            .hidden_features = config.hidden.value_or(shape[1 - in_axis]),
            .out_features = width,
            .activation = config.activation,
            .dtype = detail::is_compute_type(dtype) ? dtype : DType::f32,
            .up_bias = config.bias,
            .gate_bias = config.bias && is_gated(config.activation),
            .down_bias = config.bias,
            .parameters = {.initializer = Initializer::none}};
}

StoredMlp find_mlp(const CheckpointState& state, int layer) {
    const Check check(state.folder.native());
    const detail::MlpNaming& naming = state.config.naming;
    const std::string prefix = mlp_prefix(state, layer, check);
    refuse_quantised(state.tensors, prefix, check);
    StoredMlp mlp{options_of(state, prefix, check), {}};

    const auto add = [&](const std::string& role, std::string_view module, std::int64_t out,
                         std::int64_t in) {
        const std::string stem = prefix + std::string(module);
        mlp.parameters.push_back({role + ".weight", stem + ".weight",
                                  naming.layout == WeightLayout::in_out ? Shape{in, out} : Shape{out, in}});
        if (state.config.bias) {
            mlp.parameters.push_back({role + ".bias", stem + ".bias", Shape{out}});
        }
    };
    add("up", naming.up, mlp.options.hidden_features, mlp.options.in_features);
    if (!naming.gate.empty()) {
        add("gate", naming.gate, mlp.options.hidden_features, mlp.options.in_features);
    }
    add("down", naming.down, mlp.options.out_features, mlp.options.hidden_features);

    for (const StoredParameter& stored : mlp.parameters) {
        const Shape shape = state.tensors.shape(stored.tensor);
        check.that<FileError>(shape == stored.shape, "tensor '{}' has shape {}, but config.json implies {}",
                              stored.tensor, shape, stored.shape);
    }
    for (const std::string& name : names_under(state.tensors, prefix)) {
        check.that<FileError>(std::ranges::count(mlp.parameters, name, &StoredParameter::tensor) > 0,
                              "tensor '{}' has no place in the MLP that config.json describes", name);
    }
    return mlp;
}

std::string describe(const MlpOptions& options) {
    return fmt::format("{} -> {} -> {}, {}, biases:{}{}{}{}", options.in_features, options.hidden_features,
                       options.out_features, to_string(options.activation), options.up_bias ? " up" : "",
                       options.gate_bias ? " gate" : "", options.down_bias ? " down" : "",
                       options.up_bias || options.gate_bias || options.down_bias ? "" : " none");
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder) : state_(open_folder(folder)) {}

const std::string& Checkpoint::model_type() const {
    return state_->config.model_type;
}

const SafetensorsReader& Checkpoint::tensors() const {
    return state_->tensors;
}

MlpOptions Checkpoint::mlp_options(int layer) const {
    return find_mlp(*state_, layer).options;
}

void load_mlp(const ParallelMlp& mlp, const Checkpoint& checkpoint, int layer, Stream& stream) {
    const Check check("load_mlp", stream.device());
    const StoredMlp stored = find_mlp(checkpoint.state(), layer);
    check.that(describe(mlp.options()) == describe(stored.options),
               "the MLP is ({}), but layer {} of the checkpoint is ({})", describe(mlp.options()), layer,
               describe(stored.options));
    for (const Parameter& parameter : mlp.parameters()) {
        check.output(parameter.name, parameter.value);
    }

    const bool transposed = mlp.options().parameters.layout != checkpoint.state().config.naming.layout;
    for (const StoredParameter& source : stored.parameters) {
        load_parameter(mlp.parameter(source.parameter), checkpoint.tensors(), source.tensor, stream,
                       {.transposed = transposed});
    }
}

void load_parameter(const Parameter& parameter, const SafetensorsReader& tensors, std::string_view name,
                    Stream& stream, const LoadOptions& options) {
    Check("load_parameter", stream.device()).output(parameter.name, parameter.value);
    if (options.transposed && parameter.value.axes() >= 2) {
        tensors.read(name, parameter.value.transposed(), stream, {.shard = parameter.shard.transposed()});
    } else {
        tensors.read(name, parameter.value, stream, {.shard = parameter.shard});
    }
}

}  // namespace weft

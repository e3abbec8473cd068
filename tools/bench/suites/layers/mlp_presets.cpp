#include "bench/suites/layers/mlp_presets.hpp"

#include <utility>

#include "bench/suites/layers/random_weights.hpp"

namespace weft::bench {

MlpShape MlpShape::adjusted(const Settings& settings) const {
    MlpShape shape = *this;
    shape.activation = settings.activation.value_or(activation);
    shape.bias = settings.bias.value_or(!is_gated(shape.activation));
    shape.forward_only = forward_only || settings.forward_only || settings.weights != "same";
    shape.weights = settings.weights;
    return shape;
}

Description MlpShape::description() const {
    return {{"tokens", tokens},  {"width", width},
            {"hidden", hidden},  {"activation", std::string(to_string(activation))},
            {"bias", bias},      {"forward_only", forward_only},
            {"weights", weights}};
}

const std::vector<MlpShape>& mlp_presets() {
    using enum Activation;
    static const std::vector<MlpShape> presets{
        {"gpt2", 16384, 768, 3072, gelu_tanh, true},
        {"gpt2-medium", 16384, 1024, 4096, gelu_tanh, true},
        {"gpt-6.7b-tp8", 8192, 4096, 2048, gelu_tanh, true},
        {"gpt-175b-tp8", 8192, 12288, 6144, gelu_tanh, true},
        {"llama-1b", 16384, 2048, 8192, swiglu},
        {"llama-8b-tp8", 8192, 4096, 1792, swiglu},
        {"llama-70b-tp8", 8192, 8192, 3584, swiglu},
        {"llama-8b-tp8-decode", 16, 4096, 1792, swiglu, false, true},
        {"llama-70b-tp8-decode", 16, 8192, 3584, swiglu, false, true},
    };
    return presets;
}

std::vector<MlpShape> mlp_sweep() {
    std::vector<MlpShape> shapes;
    for (const auto& [width, hidden] : {std::pair{8192, 3584}, {4096, 1792}, {4096, 14336}}) {
        for (const int tokens : {1,   2,   4,   8,   16,  24,  32,  48,   64,   96,   128, 160,
                                 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048}) {
            shapes.push_back({"sweep", tokens, width, hidden, Activation::swiglu, false, true});
        }
    }
    return shapes;
}

std::vector<MlpShape> shapes_for(const Settings& settings, const std::vector<MlpShape>& presets,
                                 const std::vector<MlpShape>& sweep) {
    std::vector<MlpShape> known = presets;
    if (!sweep.empty() && !settings.presets.empty()) {
        known.push_back(sweep.front());
    }
    std::vector<MlpShape> shapes;
    for (const MlpShape& shape : select("--preset", settings.presets, known)) {
        if (!sweep.empty() && shape.name == sweep.front().name) {
            shapes.insert(shapes.end(), sweep.begin(), sweep.end());
        } else {
            shapes.push_back(shape);
        }
    }
    if (settings.has_shape()) {
        shapes.clear();
        for (const std::int64_t tokens : parse_sizes("--tokens", settings.tokens)) {
            shapes.push_back({"custom", tokens, parse_size("--width", settings.width),
                              parse_size("--hidden", settings.hidden)});
        }
    }
    for (MlpShape& shape : shapes) {
        shape = shape.adjusted(settings);
    }
    return shapes;
}

std::vector<Entry> entries_for(const Settings& settings, const std::vector<MlpShape>& presets,
                               Outcome (*time)(const MlpShape&, const Session&)) {
    std::vector<Entry> entries;
    for (const MlpShape& shape : shapes_for(settings, presets)) {
        entries.emplace_back(std::bind_front(time, shape));
    }
    return entries;
}

ParallelMlp make_mlp(const MlpShape& shape, std::uint64_t seed, const Group& group, const Session& session) {
    const WeightFormat format = weight_format(shape.weights);
    const auto initialize = [&](const Parameter& parameter, Stream& stream) {
        const std::int64_t inputs =
            parameter.name.starts_with("down") ? shape.hidden * group.size() : shape.width;
        fill_parameter(parameter, format, inputs, seed, stream);
    };
    return {group,
            {.in_features = shape.width,
             .hidden_features = shape.hidden * group.size(),
             .activation = shape.activation,
             .dtype = session.settings.dtype,
             .up_bias = shape.bias,
             .gate_bias = shape.bias && is_gated(shape.activation),
             .down_bias = shape.bias,
             .parameters = {.gradients = !shape.forward_only,
                            .custom_initializer = initialize,
                            .formats = {format},
                            .whole_slices = session.settings.invariant}}};
}

}  // namespace weft::bench

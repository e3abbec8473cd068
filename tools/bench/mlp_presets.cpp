#include "mlp_presets.hpp"

namespace weft::bench {

MlpShape MlpShape::adjusted(const Settings& settings) const {
    MlpShape shape = *this;
    shape.activation = settings.activation.value_or(activation);
    shape.bias = settings.bias.value_or(!is_gated(shape.activation));
    shape.forward_only = forward_only || settings.forward_only;
    return shape;
}

Description MlpShape::description() const {
    return {{"tokens", tokens}, {"width", width},
            {"hidden", hidden}, {"activation", std::string(to_string(activation))},
            {"bias", bias},     {"forward_only", forward_only}};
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

}  // namespace weft::bench

#include "checkpoint/model_config.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "check.hpp"
#include "files/json.hpp"

namespace weft::detail {
namespace {

constexpr MlpNaming gpt2_naming{"transformer.", "h", "c_fc", "", "c_proj", WeightLayout::in_out};
constexpr MlpNaming llama_naming{"model.",    "layers",    "up_proj",
                                 "gate_proj", "down_proj", WeightLayout::out_in};

// The model types whose MLP is Llama's. Others use its tensor names too, but for another function.
constexpr auto llama_family =
    std::to_array<std::string_view>({"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text",
                                     "granite", "olmo", "olmo2", "smollm3"});

struct ActivationName {
    std::string_view name;
    std::optional<Activation> plain;
    std::optional<Activation> gated;
};

constexpr auto activation_names = std::to_array<ActivationName>({
    {"gelu_new", Activation::gelu_tanh, Activation::geglu},
    {"gelu_pytorch_tanh", Activation::gelu_tanh, Activation::geglu},
    {"gelu_python_tanh", Activation::gelu_tanh, Activation::geglu},
    {"gelu_fast", Activation::gelu_tanh, Activation::geglu},
    {"gelu_accurate", Activation::gelu_tanh, Activation::geglu},
    {"gelu", Activation::gelu, {}},
    {"gelu_python", Activation::gelu, {}},
    {"relu", Activation::relu, {}},
    {"relu2", Activation::sqrelu, {}},
    {"silu", {}, Activation::swiglu},
    {"swish", {}, Activation::swiglu},
});

// Typed access to the settings. One that is null counts as left out.
class Settings {
public:
    explicit Settings(const std::filesystem::path& path)
        : json_(read_json_object(path)), check_(path.native()) {}

    const Json& json() const { return json_; }
    const Check& check() const { return check_; }

    std::optional<std::string> text(std::string_view key) const { return get<std::string>(key, "a string"); }
    bool flag(std::string_view key) const { return get<bool>(key, "true or false").value_or(false); }

    std::optional<std::int64_t> count(std::string_view key) const {
        const auto value = get<std::int64_t>(key, "a whole number");
        check_.that<FileError>(!value || (*value > 0 && *value <= std::numeric_limits<int>::max()),
                               "'{}' is {}, which is out of range", key, value.value_or(0));
        return value;
    }

private:
    template <class T>
    std::optional<T> get(std::string_view key, std::string_view kind) const {
        if (const T* value = json_.find_as<T>(key)) {
            return *value;
        }
        check_.that<FileError>(json_.find(key) == nullptr, "'{}' must be {}", key, kind);
        return std::nullopt;
    }

    Json json_;
    Check check_;
};

Activation activation_named(std::string_view name, bool gated, const Check& check) {
    for (const ActivationName& known : activation_names) {
        if (const auto activation = gated ? known.gated : known.plain; activation && known.name == name) {
            return *activation;
        }
    }
    check.fail<FileError>("Weft has no {}MLP with the activation '{}'", gated ? "gated " : "", name);
}

ModelConfig gpt2_config(const Settings& settings) {
    const std::string activation = settings.text("activation_function").value_or("gelu_new");
    ModelConfig config{.model_type = "gpt2",
                       .naming = gpt2_naming,
                       .activation = activation_named(activation, false, settings.check()),
                       .bias = true,
                       .layers = settings.count("n_layer"),
                       .width = settings.count("n_embd"),
                       .hidden = settings.count("n_inner")};
    if (config.width && !config.hidden) {
        config.hidden = 4 * *config.width;
    }
    return config;
}

std::string gate_activation(const Settings& settings, const std::string& model_type) {
    if (!model_type.starts_with("gemma")) {
        return settings.text("hidden_act").value_or("silu");
    }
    if (model_type != "gemma") {
        return settings.text("hidden_activation").value_or("gelu_pytorch_tanh");
    }
    // The first Gemma models say "gelu" and mean its tanh form, which is how transformers reads them too.
    const std::string name = settings.text("hidden_act").value_or("gelu");
    return name == "gelu" ? "gelu_pytorch_tanh" : name;
}

ModelConfig llama_config(const Settings& settings, const std::string& model_type) {
    return {.model_type = model_type,
            .naming = llama_naming,
            .activation = activation_named(gate_activation(settings, model_type), true, settings.check()),
            .bias = settings.flag("mlp_bias"),
            .layers = settings.count("num_hidden_layers"),
            .width = settings.count("hidden_size"),
            .hidden = settings.count("intermediate_size")};
}

void refuse_quantised(const Settings& settings) {
    for (const std::string_view key : {"quantization_config", "quantization"}) {
        if (const Json* quantisation = settings.json().find(key)) {
            const auto* method = quantisation->find_as<std::string>("quant_method");
            settings.check().fail<FileError>(
                "the model is quantised ('{}'{}): Weft needs F32, F16 or BF16 weights", key,
                method != nullptr ? " says " + *method : " is set");
        }
    }
}

}  // namespace

ModelConfig read_model_config(const std::filesystem::path& path) {
    const Settings settings(path);
    refuse_quantised(settings);
    const auto model_type = settings.text("model_type");
    if (!model_type) {
        settings.check().fail<FileError>("unknown architecture: there is no 'model_type'");
    }
    if (*model_type == "gpt2") {
        return gpt2_config(settings);
    }
    settings.check().that<FileError>(std::ranges::count(llama_family, *model_type) > 0,
                                     "unknown architecture: the model_type is '{}', and Weft loads gpt2, {}",
                                     *model_type, fmt::join(llama_family, ", "));
    return llama_config(settings, *model_type);
}

}  // namespace weft::detail

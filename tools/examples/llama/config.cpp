#include "config.hpp"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numbers>
#include <optional>
#include <string>

#include <nlohmann/json.hpp>

#include <weft/error.hpp>

namespace llama {
namespace {

using Json = nlohmann::json;

/// Becomes a FileError that names the file.
struct BadSetting : std::runtime_error {
    using std::runtime_error::runtime_error;
};

/// Null if it is left out.
Json setting(const Json& json, const std::string& key) {
    return json.contains(key) ? json.at(key) : Json();
}

void refuse_if(bool is_asked_for, const std::string& key, const Json& value, const std::string& feature) {
    if (is_asked_for) {
        throw BadSetting("'" + key + "' is " + value.dump() + ", but this example has no " + feature);
    }
}

/// Refuses any value but null and `plain`.
void refuse_other_than(const Json& plain, const Json& json, const std::string& key,
                       const std::string& feature) {
    const Json value = setting(json, key);
    refuse_if(!value.is_null() && value != plain, key, value, feature);
}

bool flag(const Json& json, const std::string& key) {
    const Json value = setting(json, key);
    if (!value.is_null() && !value.is_boolean()) {
        throw BadSetting("'" + key + "' is " + value.dump() + ", but must be true or false");
    }
    return value == true;
}

double positive(const Json& json, const std::string& key, std::optional<double> fallback = {}) {
    const Json value = setting(json, key);
    if (value.is_null() && fallback) {
        return *fallback;
    }
    if (!value.is_number() || value <= 0) {
        throw BadSetting("'" + key + "' is " + value.dump() + ", but must be a positive number");
    }
    return value.get<double>();
}

std::int64_t count(const Json& json, const std::string& key, std::optional<double> fallback = {}) {
    constexpr double most = 1 << 24;
    const double value = positive(json, key, fallback);
    if (value != std::floor(value) || value < 1 || value > most) {
        throw BadSetting("'" + key + "' is " + Json(value).dump() +
                         ", but must be a whole number up to 2^24");
    }
    return static_cast<std::int64_t>(value);
}

void refuse_sliding_window(const Json& json, const std::string& type) {
    const std::string feature = "sliding window";
    if (type == "qwen2") {  // It states a window even when it uses none.
        refuse_other_than(false, json, "use_sliding_window", feature);
    } else {
        const Json window = json.value("sliding_window", type == "mistral" ? Json(4096) : Json());
        refuse_if(!window.is_null(), "sliding_window", window, feature);
    }
    for (const Json& kind : setting(json, "layer_types")) {
        refuse_if(kind != "full_attention", "layer_types", kind, "such attention");
    }
}

/// Llama 3.1 slows the long waves down, leaves the short ones, and blends those between.
double llama3_frequency(double frequency, const Json& rope) {
    const double waves =
        positive(rope, "original_max_position_embeddings") * frequency / (2 * std::numbers::pi);
    const double low = positive(rope, "low_freq_factor");
    const double high = positive(rope, "high_freq_factor");
    const double kept = waves <= low ? 0 : waves >= high ? 1 : (waves - low) / (high - low);
    return frequency * (kept + (1 - kept) / positive(rope, "factor"));
}

std::vector<float> rotary_frequencies(const Json& json, std::int64_t head_size) {
    // transformers 4 writes the first, and 5 the second.
    const std::string key = setting(json, "rope_scaling").is_null() ? "rope_parameters" : "rope_scaling";
    const Json rope = setting(json, key);
    const Json kind = setting(rope, rope.contains("rope_type") ? "rope_type" : "type");
    refuse_if(!rope.empty() && kind != "default" && kind != "llama3", key, rope, "such rotary scaling");
    refuse_other_than(1, json, "partial_rotary_factor", "partial rotary embedding");
    refuse_other_than(1, rope, "partial_rotary_factor", "partial rotary embedding");
    refuse_other_than(false, json, "rope_interleaved", "interleaved rotary embedding");
    refuse_if(head_size % 2 != 0, "head_dim", head_size, "heads of an odd size");

    const double theta = positive(rope, "rope_theta", positive(json, "rope_theta", 10000));
    std::vector<float> frequencies;
    for (std::int64_t feature = 0; feature < head_size; feature += 2) {
        const double frequency =
            std::pow(theta, -static_cast<double>(feature) / static_cast<double>(head_size));
        frequencies.push_back(
            static_cast<float>(kind == "llama3" ? llama3_frequency(frequency, rope) : frequency));
    }
    return frequencies;
}

Config parse(const weft::Checkpoint& checkpoint, const Json& json, bool for_training) {
    const std::string& type = checkpoint.model_type();
    refuse_if(type != "llama" && type != "mistral" && type != "qwen2", "model_type", type,
              "such model: only llama, mistral and qwen2");
    refuse_sliding_window(json, type);
    if (for_training) {
        refuse_other_than(0, json, "attention_dropout", "dropout");
    }

    Config config{.checkpoint = checkpoint,
                  .vocabulary_size = count(json, "vocab_size"),
                  .width = count(json, "hidden_size"),
                  .layers = count(json, "num_hidden_layers"),
                  .query_heads = count(json, "num_attention_heads"),
                  .norm_epsilon = static_cast<float>(positive(json, "rms_norm_eps", 1e-6)),
                  .output_bias = type == "llama" && flag(json, "attention_bias"),
                  .is_tied = flag(json, "tie_word_embeddings")};
    config.qkv_bias = config.output_bias || type == "qwen2";
    config.kv_heads = count(json, "num_key_value_heads", config.query_heads);
    config.head_size = count(json, "head_dim", config.width / config.query_heads);
    refuse_if(config.query_heads % config.kv_heads != 0, "num_key_value_heads", config.kv_heads,
              "groups of unequal numbers of heads");
    config.frequencies = rotary_frequencies(json, config.head_size);
    return config;
}

}  // namespace

Config read_config(const std::filesystem::path& folder, bool for_training) {
    const weft::Checkpoint checkpoint(folder);  // Refuses a folder that is damaged or quantised.
    const std::filesystem::path path = folder / "config.json";
    try {
        return parse(checkpoint, Json::parse(std::ifstream(path)), for_training);
    } catch (const BadSetting& error) {
        throw weft::FileError(path.string() + ": " + error.what());
    } catch (const Json::exception& error) {
        throw weft::FileError(path.string() + ": " + error.what());
    }
}

}  // namespace llama

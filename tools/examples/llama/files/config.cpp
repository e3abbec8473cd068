#include "config.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>

#include <weft/error.hpp>

namespace llama {
namespace {

using weft::ConfigValue;

constexpr auto model_types =
    std::to_array<std::string_view>({"llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe"});

void refuse_if(bool is_asked_for, const ConfigValue& setting, const std::string& feature) {
    if (is_asked_for) {
        setting.refuse("this example has no " + feature);
    }
}

void refuse_other_attention(const ConfigValue& json, const std::string& type) {
    // transformers takes a null for false.
    refuse_if(!json["is_causal"].boolean(!json.contains("is_causal")), json["is_causal"],
              "bidirectional attention");
    refuse_if(type == "llama" && json["sliding_window"].has_value(), json["sliding_window"],
              "sliding window for llama");
    // These act through transformers' KV cache, whatever the model.
    refuse_if(json["kv_sharing_modes"].has_value(), json["kv_sharing_modes"], "shared KV cache");
    refuse_if(json["num_kv_shared_layers"].integer(0) != 0, json["num_kv_shared_layers"], "shared KV cache");
}

ConfigValue first_of(const ConfigValue& first, const ConfigValue& second) {
    return first.has_value() ? first : second;
}

/// Llama 3.1 slows the long waves down, leaves the short ones, and blends those between.
double llama3_frequency(double frequency, const ConfigValue& json, const ConfigValue& rope) {
    const std::string key = "original_max_position_embeddings";
    const ConfigValue context = first_of(json[key], first_of(rope[key], json["max_position_embeddings"]));
    const double waves = context.positive_number() * frequency / (2 * std::numbers::pi);
    const double low = rope["low_freq_factor"].positive_number();
    const double high = rope["high_freq_factor"].positive_number();
    const double kept = waves <= low ? 0 : waves >= high ? 1 : (waves - low) / (high - low);
    return frequency * (kept + (1 - kept) / rope["factor"].positive_number());
}

ConfigValue rope_of(const ConfigValue& json) {
    // transformers 5 writes the second. The first is from 4, and replaces it unless it is empty.
    return json[json["rope_scaling"].items().empty() ? "rope_parameters" : "rope_scaling"];
}

ConfigValue rope_kind(const ConfigValue& json) {
    return first_of(rope_of(json)["rope_type"], rope_of(json)["type"]);
}

/// With Phi-3's "longrope", a sequence that grows past this many tokens changes its frequencies.
std::optional<int> short_context(const ConfigValue& json) {
    if (json["model_type"].text() != "phi3" || rope_kind(json).text("") != "longrope") {
        return std::nullopt;
    }
    return json["original_max_position_embeddings"].positive_integer(4096);
}

void scale_for_short_context(Config& config, const ConfigValue& json, double context) {
    const ConfigValue rope = rope_of(json);
    const std::vector<ConfigValue> factors = rope["short_factor"].items();
    if (factors.size() != config.frequencies.size()) {
        rope["short_factor"].refuse("it needs " + std::to_string(config.frequencies.size()) + " numbers");
    }
    for (std::size_t pair = 0; pair < factors.size(); ++pair) {
        config.frequencies[pair] /= static_cast<float>(factors[pair].positive_number());
    }
    const double longest = json["max_position_embeddings"].positive_number(4096);
    const double stretch = rope["factor"].positive_number(longest / context);
    const double usual = stretch <= 1 ? 1 : std::sqrt(1 + std::log(stretch) / std::log(context));
    config.rotary_scale = static_cast<float>(rope["attention_factor"].positive_number(usual));
}

std::vector<float> rotary_frequencies(const ConfigValue& json, std::int64_t head_size) {
    const ConfigValue rope = rope_of(json);
    const ConfigValue kind = rope_kind(json);
    const bool is_llama3 = kind.text("default") == "llama3";
    refuse_if(!is_llama3 && kind.text("default") != "default" && !short_context(json), kind,
              "such rotary scaling");
    refuse_if(rope.contains("full_attention"), rope["full_attention"], "rotary settings by type of layer");
    const ConfigValue share = first_of(rope["partial_rotary_factor"], json["partial_rotary_factor"]);
    refuse_if(share.number(1) != 1, share, "partial rotary embedding");
    refuse_if(json["rope_interleaved"].boolean(false), json["rope_interleaved"],
              "interleaved rotary embedding");

    const double theta = first_of(rope["rope_theta"], json["rope_theta"]).positive_number(10000);
    std::vector<float> frequencies;
    for (std::int64_t feature = 0; feature < head_size; feature += 2) {
        const double frequency =
            std::pow(theta, -static_cast<double>(feature) / static_cast<double>(head_size));
        frequencies.push_back(
            static_cast<float>(is_llama3 ? llama3_frequency(frequency, json, rope) : frequency));
    }
    return frequencies;
}

std::int64_t head_size_of(const weft::Checkpoint& checkpoint) {
    constexpr int widest_head = 1 << 16;
    const weft::ColumnLinearOptions qkv = checkpoint.qkv_options(0);
    const std::int64_t size = qkv.out_features[1] / qkv.kv_heads;
    refuse_if(size % 2 != 0, checkpoint.config()["head_dim"], "heads of an odd size");
    refuse_if(size > widest_head, checkpoint.config()["head_dim"], "heads that wide");
    return size;
}

/// As torch.nn.Embedding, which counts a negative one from the end.
std::optional<std::int64_t> padding_id(const ConfigValue& json, std::int64_t vocabulary_size) {
    const bool has_default = json["model_type"].text() == "phi3" && !json.contains("pad_token_id");
    const std::int64_t id = json["pad_token_id"].integer(has_default ? 32000 : vocabulary_size);
    if (id < -vocabulary_size || id >= vocabulary_size) {
        return std::nullopt;
    }
    return (id + vocabulary_size) % vocabulary_size;
}

/// What transformers' generate() follows.
ConfigValue generation_settings(const Config& config) {
    const std::filesystem::path file = config.folder / "generation_config.json";
    return std::filesystem::exists(file) ? ConfigValue(file) : config.checkpoint.config();
}

}  // namespace

Config read_config(const std::filesystem::path& folder, bool for_training) {
    const weft::Checkpoint checkpoint(folder);
    const ConfigValue& json = checkpoint.config();
    const std::string& type = checkpoint.model_type();
    refuse_if(std::ranges::count(model_types, type) == 0, json["model_type"],
              "such model: only llama, mistral, phi3, qwen2, qwen3 and qwen3_moe");
    const bool is_qwen3 = type.starts_with("qwen3");
    refuse_other_attention(json, type);

    Config config{.folder = folder,
                  .checkpoint = checkpoint,
                  .vocabulary_size = json["vocab_size"].positive_integer(),
                  .width = json["hidden_size"].positive_integer(),
                  .layers = json["num_hidden_layers"].positive_integer(),
                  .output_bias = (type == "llama" || is_qwen3) && json["attention_bias"].boolean(false),
                  .has_head_norms = is_qwen3,
                  .has_fused_tensors = type == "phi3",
                  .is_quantized = !json["quantization_config"].items().empty()};
    const ConfigValue cache_scheme = json["quantization_config"]["kv_cache_scheme"];
    refuse_if(cache_scheme.has_value(), cache_scheme, "quantised KV cache");
    const double epsilon = json["rms_norm_eps"].positive_number(type == "phi3" ? 1e-5 : 1e-6);
    refuse_if(epsilon < std::numeric_limits<float>::min() || epsilon > std::numeric_limits<float>::max(),
              json["rms_norm_eps"], "epsilon outside the range of f32");
    config.norm_epsilon = static_cast<float>(epsilon);
    config.head_size = head_size_of(checkpoint);
    config.frequencies = rotary_frequencies(json, config.head_size);
    if (const std::optional<int> context = short_context(json)) {
        scale_for_short_context(config, json, *context);
    }
    if (for_training) {
        refuse_if(config.is_quantized, json["quantization_config"]["quant_method"],
                  "training of quantised weights");
        refuse_if(json["attention_dropout"].number(0) != 0, json["attention_dropout"], "dropout");
        refuse_if(type == "phi3" && json["resid_pdrop"].number(0) != 0, json["resid_pdrop"], "dropout");
        refuse_if(type == "qwen3_moe" && json["output_router_logits"].boolean(false),
                  json["output_router_logits"], "auxiliary loss");
        config.padding_id = padding_id(json, config.vocabulary_size);
    }
    config.is_tied = checkpoint.has_tied_embeddings();
    return config;
}

void check_length(const Config& config, std::int64_t tokens) {
    const ConfigValue chunk = config.checkpoint.config()["attention_chunk_size"];
    refuse_if(chunk.integer(tokens) < tokens, chunk,
              "chunked attention, which " + std::to_string(tokens) + " tokens need");
    const ConfigValue& json = config.checkpoint.config();
    if (const std::optional<int> context = short_context(json); context && tokens > *context) {
        rope_kind(json).refuse("this example follows that only up to " + std::to_string(*context) +
                               " tokens, not " + std::to_string(tokens));
    }
}

std::int64_t window_of(const Config& config, int layer) {
    constexpr int none = std::numeric_limits<int>::max();
    const ConfigValue& json = config.checkpoint.config();
    const std::string& type = config.checkpoint.model_type();
    // Qwen states a window even when it uses none.
    const bool is_off =
        type == "llama" || (type.starts_with("qwen") && !json["use_sliding_window"].boolean(false));
    const int fallback = type == "phi3" || json.contains("sliding_window") ? none : 4096;
    const int window = is_off ? none : json["sliding_window"].positive_integer(fallback);

    // Only these two may have layers of both types.
    const bool may_mix = type == "qwen2" || type == "qwen3";
    bool slides = window != none && (!may_mix || layer >= json["max_window_layers"].integer(28));
    if (const std::vector<ConfigValue> kinds = json["layer_types"].items(); layer < std::ssize(kinds)) {
        const ConfigValue& kind = kinds[layer];
        slides = may_mix ? window != none && kind.text() == "sliding_attention" : slides;
        refuse_if(kind.text() != (slides ? "sliding_attention" : "full_attention"), kind,
                  "such attention with these settings");
    }
    return slides ? window : none;
}

std::vector<std::int64_t> end_ids(const Config& config) {
    const std::string key = "eos_token_id";
    const ConfigValue setting = first_of(generation_settings(config)[key], config.checkpoint.config()[key]);
    std::vector<ConfigValue> items{setting};
    try {
        items = setting.items();
    } catch (const weft::FileError&) {  // NOLINT(bugprone-empty-catch): it is one id, and no list.
    }
    if (items.empty()) {
        setting.refuse("--stop-at-end needs the id that ends a text");
    }
    std::vector<std::int64_t> ids(items.size());
    std::ranges::transform(items, ids.begin(), [](const ConfigValue& item) { return item.integer(); });
    return ids;
}

std::vector<std::string> listed_tensors(const Config& config) {
    return weft::SafetensorsReader(config.folder /
                                   config.checkpoint.config()["transformers_weights"].text(""))
        .names();
}

std::vector<std::string> ignored_generation_settings(const Config& config) {
    std::vector<std::string> keys;
    try {
        const ConfigValue json = generation_settings(config);
        const auto note_if = [&](bool changes_tokens, const char* key) {
            if (changes_tokens) {
                keys.emplace_back(key);
            }
        };
        note_if(json["do_sample"].boolean(false), "do_sample");
        for (const char* key :
             {"num_beams", "repetition_penalty", "encoder_repetition_penalty", "guidance_scale"}) {
            note_if(json[key].number(1) != 1, key);
        }
        for (const char* key : {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length",
                                "min_new_tokens", "penalty_alpha"}) {
            note_if(json[key].number(0) != 0, key);
        }
        for (const char* key : {"bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias",
                                "forced_bos_token_id", "forced_eos_token_id",
                                "exponential_decay_length_penalty", "watermarking_config"}) {
            note_if(json[key].has_value(), key);
        }
    } catch (const weft::FileError& error) {
        keys.emplace_back(error.what());  // Nothing here depends on these settings, so the model still runs.
    }
    return keys;
}

}  // namespace llama

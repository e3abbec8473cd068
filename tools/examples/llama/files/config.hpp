#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <weft/checkpoint.hpp>

namespace llama {

/// A model folder, and what its config.json says beyond the layers' options that the Checkpoint gives.
struct Config {
    /// Whether the blocks' projections are quantised in memory.
    bool keeps_quantized() const { return is_quantized || format_to_load; }
    bool has_quantized_head() const { return is_quantized && !is_tied; }

    std::filesystem::path folder;
    weft::Checkpoint checkpoint;
    std::int64_t vocabulary_size = 0;
    std::int64_t width = 0;
    std::int64_t layers = 0;
    std::int64_t head_size = 0;
    float norm_epsilon = 0;
    bool output_bias = false;
    bool has_head_norms = false;     ///< Of each query and key, before the rotary embedding.
    bool has_fused_tensors = false;  ///< One for Q, K and V, and one for the gate and up.
    bool is_quantized = false;       ///< In the files.
    /// For files that are not quantised: what the blocks' projections are rounded to as they load.
    std::optional<weft::WeightFormat> format_to_load{};
    bool is_tied = false;              ///< Whether the head uses the embedding's table.
    std::vector<float> frequencies{};  ///< The rotary angle per position, for each pair of a head's features.
    float rotary_scale = 1;            ///< Multiplies the queries and the keys.
    std::optional<std::int64_t> padding_id{};  ///< Looking its row up gives the table no gradient.
};

/// What starts the names of a block's tensors.
inline std::string block_name(int index) {
    return "model.layers." + std::to_string(index) + ".";
}

/// Throws weft::FileError, naming the setting, for a model that the example would compute wrongly.
Config read_config(const std::filesystem::path& folder, bool for_training);

/// The same for a setting that changes only sequences longer than some limit.
void check_length(const Config& config, std::int64_t tokens);

/// How many positions a query of this layer sees, with its own. Throws as read_config does.
std::int64_t window_of(const Config& config, int layer);

/// The ids that end a text. Throws weft::FileError if the model names none.
std::vector<std::int64_t> end_ids(const Config& config);

/// The checkpoint's tensors, without those that its files hold but its index leaves out.
std::vector<std::string> listed_tensors(const Config& config);

/// The folder's settings for transformers' generate() that would make it choose other than the likeliest
/// token.
std::vector<std::string> ignored_generation_settings(const Config& config);

}  // namespace llama

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <weft/group.hpp>

#include "files/config.hpp"
#include "files/ids.hpp"

namespace llama {

struct DecodeOptions {
    std::int64_t tokens = 32;
    std::string logits_file{};  ///< If set, gets the logits of each prompt and its new tokens but the last.
    Ids end_ids{};              ///< A sequence ends with the first of these that it draws.
    bool samples = false;       ///< Otherwise it takes the likeliest token.
    double temperature = 1;
    std::int64_t top_k = 0;
    double top_p = 1;
    std::int64_t seed = 0;  ///< Of the first prompt. The next has the next number.
};

/// Calls `report` on all ranks with the continuation of each prompt, and then writes the logits. Throws
/// weft::Error instead if they are not finite. No prompt is empty.
///
/// Returns the seconds of a step, which adds a token to each prompt, unless all steps were the warm-up.
std::optional<double> decode(const weft::Group& group, const Config& config, weft::DType dtype,
                             const std::vector<Ids>& prompts, const DecodeOptions& options,
                             const std::function<void(const Ids&)>& report);

}  // namespace llama

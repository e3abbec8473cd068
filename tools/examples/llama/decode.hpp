#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <weft/group.hpp>

#include "config.hpp"

namespace llama {

struct DecodeOptions {
    std::int64_t tokens = 32;
    std::string logits_file{};  ///< If set, gets the logits of the prompt and of all new tokens but the last.
};

/// The greedy continuation of a prompt that is not empty. All ranks get it.
std::vector<std::int64_t> decode(const weft::Group& group, const Config& config, weft::DType dtype,
                                 const std::vector<std::int64_t>& prompt, const DecodeOptions& options);

}  // namespace llama

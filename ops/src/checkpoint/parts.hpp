#pragma once

// Which rank holds which part of the tensors that a group saves.

#include <map>
#include <span>
#include <string>
#include <vector>

#include <weft/sharded_files.hpp>

#include "files/safetensors_writer.hpp"

namespace weft::detail {

struct Part {
    int rank;
    std::size_t index;  ///< In that rank's list.
    Shard shard;
};

struct JoinedTensor {
    TensorEntry entry;
    std::vector<Part> parts;  ///< Without replicas and empty ones, by rank and then by index.
};

using JoinedTensors = std::map<std::string, JoinedTensor>;

/// What a rank tells the others of its tensors, which are valid.
std::string describe_parts(std::span<const ShardedTensor> tensors);

/// From every rank's description. Throws InvalidArgument unless each tensor's parts cover it exactly once.
JoinedTensors join_parts(const std::vector<std::string>& descriptions, const Check& check);

/// What two parts of one tensor have in common. It may have no elements.
Shard intersection(const Shard& first, const Shard& second);

}  // namespace weft::detail

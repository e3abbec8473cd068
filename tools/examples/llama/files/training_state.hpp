#pragma once

// The file of --save and --resume: whole tensors, so that any number of ranks can go on from it.

#include <cstdint>
#include <string>
#include <vector>

#include <weft/sharded_files.hpp>

namespace llama {

/// Collective. `step` is the number of steps that are done.
void save_training_state(const weft::Group& world, const std::vector<weft::ShardedTensor>& tensors,
                         std::int64_t step, const std::string& path, weft::Stream& stream);

/// Collective. Fills the tensors, and returns the step. Throws weft::FileError if the file has other tensors,
/// or values that are not finite.
std::int64_t load_training_state(const weft::Group& world, const std::vector<weft::ShardedTensor>& tensors,
                                 const std::string& path, weft::Stream& stream);

}  // namespace llama

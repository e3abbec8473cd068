#pragma once

#include <string>
#include <vector>

#include <weft/mlp.hpp>

#include "run/layer_run.hpp"

namespace weft::tools {

/// An MLP's tensors in the files: "w1", "b1" and so on, each after `prefix`.
std::vector<ParameterName> mlp_names(const std::string& prefix = "");

/// The MLP that those tensors of the input file describe.
ParallelMlp read_mlp(const Run& run, const LayerRun& step, const std::string& prefix = "");

}  // namespace weft::tools

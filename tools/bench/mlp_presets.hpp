#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "contest.hpp"

namespace weft::bench {

/// One rank's share of an MLP step.
struct MlpShape {
    std::string name{};
    std::int64_t tokens = 0;
    std::int64_t width = 0;
    std::int64_t hidden = 0;  ///< Per rank.
    Activation activation = Activation::gelu_tanh;
    bool bias = false;
    bool forward_only = false;

    /// The columns of the first GEMM, with gate and up merged.
    std::int64_t merged_hidden() const { return is_gated(activation) ? 2 * hidden : hidden; }
    /// With what --activation, --bias and --forward-only change.
    MlpShape adjusted(const Settings& settings) const;
    Description description() const;
};

const std::vector<MlpShape>& mlp_presets();

}  // namespace weft::bench

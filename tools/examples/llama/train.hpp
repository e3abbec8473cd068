#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <weft/group.hpp>

#include "files/config.hpp"
#include "kernels/adamw.hpp"

namespace llama {

struct TrainOptions {
    int data_parallel = 1;         ///< Divides the number of ranks. The rest is tensor parallelism.
    std::int64_t last_step = 20;   ///< Steps count from 1, and on through a resume.
    std::int64_t batch = 8;        ///< Sequences in a step, over all ranks.
    std::int64_t micro_batch = 2;  ///< Sequences in one forward and backward.
    std::int64_t sequence = 64;    ///< Tokens in a sequence.
    std::string resume_file{};     ///< Replaces the model's own weights.
    std::string save_file{};
    AdamWOptions optimizer{};
};

struct StepResult {
    std::int64_t step = 0;
    double loss = 0;           ///< The mean over the batch's tokens.
    double gradient_norm = 0;  ///< Before clipping.
};

/// Trains on consecutive sequences of `text`, which wraps around. `report` is called on all ranks.
/// Returns the median seconds of a step, unless there was none but the first, which is the warm-up.
std::optional<double> train(const weft::Group& world, const Config& config, weft::DType dtype,
                            const std::vector<std::int64_t>& text, const TrainOptions& options,
                            const std::function<void(const StepResult&)>& report);

}  // namespace llama

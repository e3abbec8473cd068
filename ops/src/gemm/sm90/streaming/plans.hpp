#pragma once

// How the streaming kernel enters the plans of problems with block scales.

#include <vector>

#include "gemm/cuda/architecture.hpp"
#include "gemm/sm90/configs.hpp"
#include "gemm/sm90/streaming/launch.hpp"

namespace weft::detail::sm90 {

/// Every configuration that can run the problem, the fastest by the model first.
std::vector<StreamingConfig> streaming_configs_for(const GemmProblem& problem, const GpuLimits& gpu);

SharedPlan make_streaming_plan(const StreamingConfig& config);

ArchitectureKernels::Offer offer_streaming(const GemmProblem& problem, const GpuLimits& gpu);

}  // namespace weft::detail::sm90

#pragma once

// The plans that launch the kernel template for a dense product.

#include "gemm/plan.hpp"
#include "gemm/sm90/claim_counters.hpp"
#include "gemm/sm90/configs.hpp"

namespace weft::detail::sm90 {

/// For TileKind::scaled, `problem` is in_pairs() of those that the plan will run. It borrows `counters`.
SharedPlan make_persistent_plan(const GemmProblem& problem, const Config& config, const KernelRow& row,
                                int sm_budget, ClaimCounters& counters, const Device& device);

SharedPlan make_split_plan(const GemmProblem& problem, const Config& config, const KernelRow& row,
                           const Device& device);

}  // namespace weft::detail::sm90

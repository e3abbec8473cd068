#pragma once

#include "gemm/plan.hpp"

namespace weft::detail {

/// Runs an invariant problem whose layout suits none of the device's kernels, with the bits that they give:
/// for each tile of d and a chunk of rows at a time, on aligned copies of the tensors that need them. Chooses
/// the plans of those GEMMs now. The problem has no scales, no gradient epilogue and no column sums.
SharedPlan padded_plan(const GemmProblem& problem, Stream& stream);

}  // namespace weft::detail

#pragma once

#include "gemm/cublaslt/cublaslt.hpp"
#include "gemm/plan.hpp"

namespace weft::detail {

/// A plan that multiplies FP8 tokens and FP8 weights as they are, in one of cuBLASLt's scaled modes. Null if
/// none fits the problem, the GPU and the library. It borrows `cublaslt`.
SharedPlan make_lt_scaled_plan(const GemmProblem& problem, CublasLt& cublaslt, const Device& device);

}  // namespace weft::detail

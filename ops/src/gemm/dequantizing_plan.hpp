#pragma once

#include "gemm/plan.hpp"

namespace weft::detail {

/// The most memory for dequantised weights, unless 128 columns of b take more. It fits an H100's L2 cache.
constexpr std::int64_t most_dequantized_bytes = std::int64_t{32} << 20;

/// Runs a problem that has block scales on any device: it dequantises some columns of b at a time, and gives
/// each such panel to the plan of a plain GEMM.
const SharedPlan& dequantizing_plan();

}  // namespace weft::detail

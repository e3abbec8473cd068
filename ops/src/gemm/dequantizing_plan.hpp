#pragma once

#include "gemm/plan.hpp"

namespace weft::detail {

/// The most memory for dequantised weights, unless 128 columns of b take more. For a few rows it fits an
/// H100's L2 cache. Many rows gain more from fewer launches, each of which reads all of a again.
constexpr std::int64_t most_dequantized_bytes(std::int64_t m) {
    return std::int64_t{m < 512 ? 32 : 128} << 20;
}

/// Runs a problem that has block scales on any device: it dequantises some columns of b at a time, and gives
/// each such panel to the plan of a plain GEMM.
const SharedPlan& dequantizing_plan();

}  // namespace weft::detail

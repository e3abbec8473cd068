#pragma once

// How a product of FP8 tokens and FP8 weights becomes a launch of the persistent kernel.

#include "gemm/sm90/params.hpp"

namespace weft::detail::sm90 {

/// Whether the FP8 loop can take the operands and scales of a problem with block scales.
bool suits_scaled_loop(const GemmProblem& problem);

/// Such a problem with each two elements along k as one of its working type, and without its scales.
GemmProblem in_pairs(GemmProblem problem);

TileScales tile_scales(const GemmProblem& problem);

}  // namespace weft::detail::sm90

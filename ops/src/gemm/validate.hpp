#pragma once

#include "check.hpp"
#include "gemm/problem.hpp"

namespace weft::detail {

/// Throws unless the grid is a rectangle of matrices on the device whose heights and widths line up.
void validate_grid(const Check& check, const char* name, const TileGrid& grid);

/// Throws unless the grids of a, b and d are those of a product.
void validate_shapes(const Check& check, const GemmProblem& problem);

/// Throws, naming the tensor and its tile, unless the problem is one that gemm.hpp allows.
void validate(const Check& check, const GemmProblem& problem);

}  // namespace weft::detail

#pragma once

#include <string_view>

#include "check.hpp"
#include "gemm/problem.hpp"

namespace weft::detail {

/// Throws unless the grid is a rectangle of matrices on the device whose heights and widths line up.
void validate_grid(const Check& check, const char* name, const TileGrid& grid);

/// Throws unless the grids of a, b and d are those of a product.
void validate_shapes(const Check& check, const GemmProblem& problem);

/// Throws unless `scale` is one f32 on the device for an FP8 operand, and absent for any other.
void validate_scale(const Check& check, std::string_view name, const TensorView& scale,
                    const TensorView& operand);

/// Throws, naming the tensor and its tile, unless the problem is one that gemm.hpp allows.
void validate(const Check& check, const GemmProblem& problem);

}  // namespace weft::detail

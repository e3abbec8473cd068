#pragma once

// What the public calls check before they prepare a GEMM. Messages name the tensor and its tile.

#include <string_view>

#include "check.hpp"
#include "gemm/problem.hpp"

namespace weft::detail {

/// Throws unless the tiles are matrices on the device whose heights and widths line up.
template <class Tile>
void validate_grid(const Check& check, const char* name, const Grid<Tile>& grid);

/// Throws unless the grids of a, b and d are those of a product. Messages call d `output_name`.
void validate_shapes(const Check& check, const GemmProblem& problem, const char* output_name);

/// Throws unless the problem is one that <weft/gemm.hpp> allows.
void validate(const Check& check, const GemmProblem& problem, const char* output_name);

/// Throws unless `scale` is one f32 on the device for an FP8 operand, and absent for any other.
void validate_scale(const Check& check, std::string_view name, const TensorView& scale,
                    const TensorView& operand);

/// Throws unless the steps cover each of the rows once.
void validate_schedule(const Check& check, const RowSchedule& schedule, std::int64_t rows);

inline void validate_policy(const Check& check, const GemmPolicy& policy) {
    check.that(policy.max_sms >= 0, "max_sms is negative: {}", policy.max_sms);
}

/// Throws if the policy is invariant, and the device cannot multiply operands of this type so.
void validate_invariance(const Check& check, const GemmPolicy& policy, DType operands, const Device& device);

inline void validate_activation(const Check& check, Activation activation) {
    check.that(to_string(activation) != "unknown", "{} is not an Activation", static_cast<int>(activation));
}

}  // namespace weft::detail

#pragma once

#include "gemm/plan.hpp"
#include "kernels/quantize/input_rows.hpp"

namespace weft::detail {

/// The job that makes the quantized_output of a problem from its d.
InputQuantization quantization_of(const QuantizedOutput& output, const TensorView& d);

/// `plan`, followed by that job if the problem has one and the plan leaves it undone.
SharedPlan with_quantized_output(const SharedPlan& plan, const GemmProblem& problem);

}  // namespace weft::detail

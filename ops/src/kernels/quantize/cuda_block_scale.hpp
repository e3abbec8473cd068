#pragma once

// The launches behind a GPU's BlockScaleKernels, which loads them.

#include <weft/activation.hpp>
#include <weft/stream.hpp>

#include "kernels/quantize/input_rows.hpp"

namespace weft::detail {

void load_input_kernels(const Device& device);
void launch_quantize_input(const InputQuantization& job, Stream& stream);

/// Runs the job on f(z), or f(gate) * z, rounded to the type of job.x. With `writes_x` it also stores that
/// in job.x, which overlaps neither input.
void launch_activate_and_quantize(Activation activation, const TensorView& z, const TensorView& gate,
                                  const InputQuantization& job, bool writes_x, Stream& stream);

}  // namespace weft::detail

#pragma once

// A GPU's kernels for block scales. BlockScaleKernels::of() loads them all.

#include <span>

#include <weft/activation.hpp>
#include <weft/stream.hpp>

#include "kernels/quantize/input_rows.hpp"
#include "kernels/quantize/quantized_matrix.hpp"

namespace weft::detail {

void load_input_kernels(const Device& device);
void launch_quantize_input(const InputQuantization& job, Stream& stream);

/// Runs the job on f(z), or f(gate) * z, rounded to the type of job.x, whose elements it leaves alone.
void launch_activate_and_quantize(Activation activation, const TensorView& z, const TensorView& gate,
                                  const InputQuantization& job, Stream& stream);

/// copy(i, j) = the scale of the matrix's element (i * row_step, j * column_step), in f32.
struct ScaleCopy {
    QuantizedMatrix matrix{};
    std::int64_t row_step = 0;
    std::int64_t column_step = 0;
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    MatrixRef copy{};
};

void launch_copy_scales(std::span<const ScaleCopy> jobs, Stream& stream);

}  // namespace weft::detail

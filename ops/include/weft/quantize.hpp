#pragma once

// Making FP8 operands for gemm(). A quantised tensor stands for its elements times its scale, which is one
// f32 on the device. No call here waits on the host, and the CPU and GPUs give the same bits, NaNs aside.
//
// x has a compute type (f32, f16 or bf16), and any strides that let its leading axes fold into rows. No
// output may overlap another tensor.

#include <weft/stream.hpp>
#include <weft/tensor.hpp>

namespace weft {

/// quantized = x * (1 / scale) in fp32, rounded to nearest and saturating. It has an FP8 type and x's shape.
void quantize(const TensorView& x, const TensorView& scale, const TensorView& quantized, Stream& stream);

/// Writes the scale that brings the largest magnitude in x to the limit of the FP8 type `dtype`.
///
/// It is at least the smallest normal f32, also for zeros or no elements, so the maximum of the ranks' scales
/// is that of their joined tensors. It is not finite if an element is not.
void find_scale(const TensorView& x, DType dtype, const TensorView& scale, Stream& stream);

/// find_scale(), then quantize(): both `quantized` and `scale` are outputs.
void quantize_to_fit(const TensorView& x, const TensorView& quantized, const TensorView& scale,
                     Stream& stream);

}  // namespace weft

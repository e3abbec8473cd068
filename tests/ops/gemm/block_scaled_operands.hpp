#pragma once

// Quantised weights and tokens in guarded memory, as the operands of a GemmProblem.

#include "gemm/quantized_output.hpp"
#include "kernels/quantize/block_scale_kernels.hpp"
#include "ops/layers/quantized/random_weight.hpp"
#include "support/environment.hpp"

namespace weft::test {

struct StoredWeight {
    StoredWeight(const StoredMatrices& stored, Stream& stream, const Layout& layout = {})
        : format(stored.format),
          values(stored.values, format.type == WeightType::fp8 ? DType::e4m3 : DType::u8, stream, layout),
          scales(stored.scales, format.scale_dtype, stream, layout),
          zero_points(format.zero_points == ZeroPoints::none
                          ? GuardedTensor()
                          : GuardedTensor(stored.zero_points, DType::u8, stream, layout)) {}

    /// [out, in]
    detail::Operand operand(DType working_type) const {
        return {values, scales, {format, zero_points, working_type}};
    }

    WeightFormat format;
    GuardedTensor values;
    GuardedTensor scales;
    GuardedTensor zero_points;
};

struct QuantizedTokens {
    QuantizedTokens(const Shape& shape, InputScaling scaling, double fixed, Stream& stream)
        : format{.type = WeightType::fp8,
                 .block_out = 1,
                 .block_in = detail::input_block(scaling),
                 .input = scaling},
          values(shape, DType::e4m3, stream, {.padding = 1, .stride_multiple = 16}),
          scales({shape[0], format.block_in == 0 ? 1 : detail::ceil_div(shape[1], format.block_in)},
                 DType::f32, stream, {.padding = 1, .stride_multiple = 4}),
          fixed_scale(scaling == InputScaling::fixed ? upload_vector(Matrix(1, 1, fixed), DType::f32, stream)
                                                     : Tensor()) {}

    detail::Operand operand(DType working_type) const { return {values, scales, {format, {}, working_type}}; }
    detail::QuantizedOutput output() const { return {format.input, values, scales, fixed_scale}; }

    void quantize(const TensorView& x, Stream& stream) const {
        detail::BlockScaleKernels::of(stream.device()).quantize_input(quantization_of(output(), x), stream);
    }

    Matrix dequantized(Stream& stream) const {
        return test::dequantized({format, download(values, stream), download(scales, stream)});
    }

    WeightFormat format;
    GuardedTensor values;
    GuardedTensor scales;
    Tensor fixed_scale;
};

}  // namespace weft::test

// The kernels for block scales, which must give the bits of the formats' definitions on every device.

#include <cmath>

#include "kernels/quantize/block_scale_kernels.hpp"
#include "layers/common/weight_formats.hpp"
#include "ops/gemm/block_scaled_operands.hpp"
#include "support/catch.hpp"
#include "support/turns.hpp"

namespace weft::test {
namespace {

constexpr InputScaling input_scalings[] = {InputScaling::fixed, InputScaling::token, InputScaling::block,
                                           InputScaling::block_power_of_two};

/// The number of bytes in which the device's quantisation of x differs from that of the host's loops.
std::int64_t bytes_unlike_host(const Matrix& x, DType dtype, const Layout& layout, InputScaling scaling,
                               double fixed_scale, Stream& stream) {
    Stream host = Device::cpu().make_stream();
    const auto bytes_on = [&](Stream& on) {
        const GuardedTensor input(x, dtype, on, layout);
        const QuantizedTokens tokens(x.shape(), scaling, fixed_scale, on);
        tokens.quantize(input, on);
        CHECK(tokens.values.guards_intact(on));
        CHECK(tokens.scales.guards_intact(on));
        const TensorView& values = tokens.values;
        return std::pair(
            download({values.data(), DType::u8, values.shape(), values.strides(), values.location()}, on),
            download(tokens.scales, on));
    };
    const auto [values, scales] = bytes_on(stream);
    const auto [host_values, host_scales] = bytes_on(host);
    const auto differences = [](const Matrix& left, const Matrix& right) {
        std::int64_t count = 0;
        for (std::size_t i = 0; i < left.values().size(); ++i) {
            const double value = left.values()[i];
            count +=
                value == right.values()[i] || (std::isnan(value) && std::isnan(right.values()[i])) ? 0 : 1;
        }
        return count;
    };
    return differences(values, host_values) + differences(scales, host_scales);
}

}  // namespace

TEST_CASE("quantised tokens stand for what their format defines", "[quantized][block-scale]") {
    Stream stream = device().make_stream();
    // A GPU has other kernels past 512 tokens and 8,192 features, and a thread block holds up to 32,768.
    for (const Shape& shape :
         {Shape{1, 1}, {3, 8}, {5, 1195}, {2, 3584}, {33, 4360}, {513, 264}, {2, 8200}, {1, 32776}}) {
        for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
            for (const InputScaling scaling : input_scalings) {
                if (!my_turn()) {
                    continue;
                }
                CAPTURE(to_string(shape), to_string(dtype), scaling);
                Matrix x = random_matrix(shape[0], shape[1], dtype, 1);
                x(0, shape[1] - 1) = -9;
                const GuardedTensor input(x, dtype, stream);
                const QuantizedTokens tokens(shape, scaling, 0x1.8p-8, stream);
                tokens.quantize(input, stream);
                CHECK(matches(tokens.dequantized(stream), through_fp8(x, scaling, 0x1.8p-8), exact));
            }
        }
    }
}

TEST_CASE("a GPU quantises tokens to the CPU's bits, whatever their values",
          "[quantized][block-scale][gpu]") {
    Stream stream = device().make_stream();
    for (const DType dtype : {DType::f32, DType::bf16}) {
        // Each row has a size of its own, from below the subnormals to past the largest value.
        Matrix x = random_matrix(290, 1024, dtype, 2);
        for (std::int64_t row = 0; row < x.height(); ++row) {
            for (std::int64_t column = 0; column < x.width(); ++column) {
                const auto exponent = static_cast<int>(row - 150 - (column % 3 == 0 ? column % 23 : 0));
                x(row, column) = rounded(std::ldexp(x(row, column), exponent), dtype);
            }
        }
        x(150, 3) = -0.0;
        x(151, 200) = std::nan("");
        x(152, 1023) = -infinity;
        for (const InputScaling scaling : input_scalings) {
            for (const Layout& layout : {Layout{}, Layout{.padding = 3, .offset = 1}}) {
                CAPTURE(to_string(dtype), scaling, to_string(layout));
                CHECK(bytes_unlike_host(x, dtype, layout, scaling, 0.0123, stream) == 0);
            }
        }
    }
}

TEST_CASE("any part of a weight is dequantised to its nearest values", "[quantized][block-scale]") {
    Stream stream = device().make_stream();
    const Shape shape{132, 1248};
    for (const WeightFormat& format : all_formats()) {
        const RandomWeight weight(format, shape, DType::f32, 3);
        for (const Layout& layout : {Layout{}, Layout{.padding = 3, .offset = 1}}) {
            const StoredWeight stored(weight.stored, stream, layout);
            const detail::QuantizedMatrix matrix(format, stored.values, stored.scales, stored.zero_points);
            for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
                for (const auto& [rows, columns] : {std::pair(Range{0, 132}, Range{0, 1248}),
                                                    {Range{125, 131}, Range{96, 1136}},
                                                    {Range{1, 4}, Range{8, 264}},
                                                    {Range{0, 2}, Range{128, 141}}}) {
                    if (!my_turn()) {
                        continue;
                    }
                    CAPTURE(detail::describe(format), to_string(layout), to_string(dtype), rows.begin);
                    const GuardedTensor part({rows.size(), columns.size()}, dtype, stream);
                    detail::BlockScaleKernels::of(device()).dequantize(matrix, rows.begin, columns.begin,
                                                                       part, stream);
                    CHECK(matches(part,
                                  rounded(rounded(weight.weight.block(rows, columns), DType::f32), dtype),
                                  exact, stream));
                }
            }
        }
    }
}

}  // namespace weft::test

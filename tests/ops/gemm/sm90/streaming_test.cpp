// Every main loop of the streaming kernel, at every height and split.

#include <optional>
#include <set>

#include "gemm/sm90/streaming/plans.hpp"
#include "layers/common/weight_formats.hpp"
#include "ops/gemm/block_scaled_operands.hpp"
#include "ops/gemm/sm90/hopper_case.hpp"
#include "support/turns.hpp"

namespace weft::test {
namespace {

/// Each loop, each length of a scale's run, and each kind of scale and zero point.
std::vector<WeightFormat> streamed_formats() {
    using enum WeightType;
    return {
        weight_format("fp8-tensor"),
        weight_format("fp8-channel"),
        weight_format("fp8-block"),
        weight_format("int4"),
        weight_format("mxfp4"),
        {.type = fp8,
         .block_out = 64,
         .block_in = 256,
         .scale_dtype = DType::u8,
         .input = InputScaling::block},
        {.type = fp8, .block_out = 128, .block_in = 128, .scale_dtype = DType::bf16},
        {.type = fp8, .block_out = 48, .block_in = 384},
        {.type = int4, .block_out = 1, .block_in = 32, .scale_dtype = DType::f16},
        {.type = int4, .block_out = 1, .block_in = 96, .zero_points = ZeroPoints::stored},
        {.type = int4, .block_out = 1, .zero_points = ZeroPoints::minus_one},
    };
}

constexpr Layout whole_packets{.padding = 1, .stride_multiple = 16};

/// Checks a gated activation or a linear epilogue in each configuration of one height. Returns how many ran.
int check_streaming(const detail::sm90::GpuLimits& gpu, const WeightFormat& format, GemmSize size,
                    DType dtype, int tile_rows, bool is_gated, Stream& stream) {
    Matrix x = random_matrix(size.m, size.k, dtype, 1);
    const GuardedTensor plain(x, dtype, stream, by_rows);
    std::optional<QuantizedTokens> tokens;
    if (format.input != InputScaling::none) {
        tokens.emplace(x.shape(), format.input, 0, stream).quantize(plain, stream);
        x = tokens->dequantized(stream);
    }
    const RandomWeight up(format, {size.n, size.k}, dtype, 2);
    const RandomWeight gate(format, {size.n, size.k}, dtype, 3);
    const StoredWeight stored_up(up.stored, stream, whole_packets);
    const StoredWeight stored_gate(gate.stored, stream, whole_packets);
    const Tensor bias = upload_vector(up.bias, dtype, stream);
    const Matrix z = matmul(x, up.weight.transposed()) + up.bias;
    const Matrix expected =
        is_gated ? multiplied(activated(Activation::swiglu, matmul(x, gate.weight.transposed())), z) : z;

    const GuardedTensor d(z.shape(), dtype, stream, by_rows);
    const detail::GemmProblem problem{
        .a = tokens ? tokens->operand(dtype) : detail::Operand(plain),
        .b = stored_up.operand(dtype).transposed(),
        .d = detail::Output{d, is_gated ? Epilogue(ActivationEpilogue{Activation::swiglu, bias})
                                        : Epilogue(LinearEpilogue{.bias = bias})},
        .quantized_gate = is_gated ? std::optional(stored_gate.operand(dtype).transposed()) : std::nullopt};
    int ran = 0;
    for (const detail::sm90::StreamingConfig& config : detail::sm90::streaming_configs_for(problem, gpu)) {
        if (config.tile_rows == tile_rows && std::set{1, 3, 8}.contains(config.splits)) {
            CAPTURE(config.splits, config.shares_sm);
            assign(d, Matrix(size.m, size.n, std::nan("")), stream);
            make_streaming_plan(config)->run(problem, stream);
            // The weights and the result are rounded, and so are z and the gate.
            CHECK(matches(d, expected, tolerance(dtype, is_gated ? 5 : 2).at_scale(1), stream));
            ++ran;
        }
    }
    return ran;
}

}  // namespace

TEST_CASE("the streaming kernel is right in every format and height, at ragged edges",
          "[gpu][hopper][quantized]") {
    Stream stream = stream_on_hopper();
    const detail::sm90::Sm90Kernels kernels(device());
    std::size_t turn = 0;
    for (const WeightFormat& format : streamed_formats()) {
        for (const int rows : detail::sm90::streaming_heights) {
            // More than two windows of scales, and a short last step. One tile, or two of which one is short.
            const GemmSize size{turn % 3 == 0 ? 2 * rows - 7 : rows - 3, 136, 2368};
            const bool is_gated = turn / 2 % 2 == 0;
            ++turn;
            for (const DType dtype : half_types) {
                if (!my_turn() ||
                    (format.input != InputScaling::none && rows > detail::sm90::tallest_fp8_tile)) {
                    continue;
                }
                CAPTURE(detail::describe(format), rows, size.m, to_string(dtype), is_gated);
                CHECK(check_streaming(kernels.limits(), format, size, dtype, rows, is_gated, stream) >= 3);
            }
        }
    }
}

TEST_CASE("the streaming kernel keeps within the SMs that it may take", "[gpu][hopper][quantized]") {
    Stream stream = stream_on_hopper();
    const detail::sm90::Sm90Kernels kernels(device());
    const StoredWeight weight(RandomWeight(weight_format("int4"), {512, 1024}, DType::bf16, 1).stored,
                              stream);
    const Tensor x({8, 1024}, DType::bf16, stream);
    const Tensor d({8, 512}, DType::bf16, stream);
    const auto most_splits = [&](int max_sms) {
        int most = 0;
        for (const detail::sm90::StreamingConfig& config :
             detail::sm90::streaming_configs_for({.a = x,
                                                  .b = weight.operand(DType::bf16).transposed(),
                                                  .d = detail::Output{d},
                                                  .policy = {.max_sms = max_sms}},
                                                 kernels.limits())) {
            most = std::max(most, config.splits);
        }
        return most;
    };
    CHECK(most_splits(9) == 2);  // Of four panels.
    CHECK(most_splits(3) == 0);
}

}  // namespace weft::test

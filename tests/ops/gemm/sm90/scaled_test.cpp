// The persistent kernel's FP8 loop.

#include "layers/common/weight_formats.hpp"
#include "ops/gemm/block_scaled_operands.hpp"
#include "ops/gemm/sm90/hopper_case.hpp"
#include "ops/layers/layer_case.hpp"
#include "ops/layers/quantized/quantized_trial.hpp"
#include "support/turns.hpp"

namespace weft::test {
namespace {

/// Each type and each extent of a scale.
std::vector<WeightFormat> scaled_formats() {
    using enum WeightType;
    using enum InputScaling;
    return {
        weight_format("fp8-tensor"),
        weight_format("fp8-channel"),
        weight_format("fp8-block"),
        {.type = fp8, .block_out = 1, .scale_dtype = DType::bf16, .input = token},
        {.type = fp8, .block_out = 1, .scale_dtype = DType::u8, .input = token},
        {.type = fp8, .scale_dtype = DType::f16, .input = block},
        {.type = fp8, .block_out = 128, .block_in = 128, .scale_dtype = DType::bf16, .input = block},
        {.type = fp8, .block_out = 256, .block_in = 128, .scale_dtype = DType::f16, .input = token},
        {.type = fp8,
         .block_out = 64,
         .block_in = 128,
         .scale_dtype = DType::u8,
         .input = block_power_of_two},
    };
}

/// Tokens, and two weights with biases.
class ScaledCase {
public:
    ScaledCase(const WeightFormat& format, GemmSize size, DType dtype, Stream& stream)
        : dtype_(dtype), stream_(stream), tokens_({size.m, size.k}, format.input, 0.01, stream) {
        tokens_.quantize(GuardedTensor(random_matrix(size.m, size.k, dtype, 1), dtype, stream, by_rows),
                         stream);
        const Matrix x = tokens_.dequantized(stream);
        for (const int seed : {2, 3}) {
            const RandomWeight weight(format, {size.n, size.k}, dtype, seed);
            weights_.emplace_back(weight.stored, stream, Layout{.padding = 1, .stride_multiple = 16});
            biases_.push_back(upload_vector(weight.bias, dtype, stream));
            products_.push_back(matmul(x, weight.weight.transposed()) + weight.bias);
        }
    }

    void check_gated(detail::sm90::Sm90Kernels& kernels) {
        const GuardedTensor d = result();
        const GuardedTensor z = result();
        const GuardedTensor gate = result();
        run({.a = tokens_.operand(dtype_),
             .b = weight(0),
             .d = detail::Output{d, ActivationEpilogue{.activation = Activation::swiglu,
                                                       .bias = biases_[0],
                                                       .pre_activation = z,
                                                       .gate_bias = biases_[1],
                                                       .gate_pre_activation = gate}},
             .quantized_gate = weight(1)},
            kernels);
        CHECK(holds(z, products_[0], 2));
        CHECK(holds(gate, products_[1], 2));
        CHECK(holds(d, multiplied(activated(Activation::swiglu, products_[1]), products_[0]), 5));
    }

    void check_residual(detail::sm90::Sm90Kernels& kernels) {
        const Matrix addend = random_matrix(products_[0].shape()[0], products_[0].shape()[1], dtype_, 4);
        const GuardedTensor residual(addend, dtype_, stream_, by_rows);
        const GuardedTensor d = result();
        run({.a = tokens_.operand(dtype_),
             .b = weight(0),
             .d = detail::Output{d, LinearEpilogue{.bias = biases_[0], .residual = residual}}},
            kernels);
        CHECK(holds(d, products_[0] + addend, 2));
    }

    void check_side_by_side(detail::sm90::Sm90Kernels& kernels) {
        const std::array d{result(), result()};
        detail::GemmProblem problem{.a = tokens_.operand(dtype_), .b = {1, 2}, .d = {1, 2}};
        for (std::size_t j = 0; j < d.size(); ++j) {
            problem.b(0, j) = weight(j);
            problem.d(0, j) = {d[j], LinearEpilogue{.bias = biases_[j]}};
        }
        run(problem, kernels);
        CHECK(holds(d[0], products_[0], 2));
        CHECK(holds(d[1], products_[1], 2));
    }

private:
    detail::Operand weight(std::size_t index) const { return weights_[index].operand(dtype_).transposed(); }
    GuardedTensor result() const { return {products_[0].shape(), dtype_, stream_, by_rows}; }

    Verdict holds(const GuardedTensor& actual, const Matrix& expected, int roundings) const {
        return matches(actual, expected, tolerance(dtype_, roundings).at_scale(1), stream_);
    }

    /// On all SMs, where tiles are halved, and on a few, which claim whole ones in turn. The bits are the
    /// same.
    void run(detail::GemmProblem problem, detail::sm90::Sm90Kernels& kernels) const {
        REQUIRE(detail::sm90::suits_scaled_tiles(problem));
        const TensorView& d = problem.d.front().values;
        std::vector<Matrix> results;
        for (const int sms : {0, 6, 2}) {
            problem.policy.max_sms = sms;
            assign(d, Matrix(d.size(0), d.size(1), std::nan("")), stream_);
            kernels.make_plan(problem, {.tile = detail::sm90::TileKind::scaled}, device())
                ->run(problem, stream_);
            results.push_back(download(d, stream_));
            CHECK(matches(results.back(), results.front(), exact));
        }
    }

    DType dtype_;
    Stream& stream_;
    QuantizedTokens tokens_;
    std::vector<StoredWeight> weights_;
    std::vector<Tensor> biases_;
    std::vector<Matrix> products_;
};

}  // namespace

TEST_CASE("the FP8 loop is right with every kind of scale, at ragged edges", "[gpu][hopper][quantized]") {
    Stream stream = stream_on_hopper();
    detail::sm90::Sm90Kernels kernels(device());
    for (const WeightFormat& format : scaled_formats()) {
        // More steps than stages, with a short last one; an odd number; and the fewest.
        for (const GemmSize size : {GemmSize{389, 328, 1232}, GemmSize{130, 136, 896},
                                    GemmSize{70, 584, format.block_out == 1 ? 144 : 96}}) {
            for (const DType dtype : half_types) {
                if (!my_turn()) {
                    continue;
                }
                CAPTURE(detail::describe(format), size.m, to_string(dtype));
                ScaledCase trial(format, size, dtype, stream);
                trial.check_gated(kernels);
                trial.check_residual(kernels);
                trial.check_side_by_side(kernels);
            }
        }
    }
}

TEST_CASE("an FP8 MLP with many tokens is right on the FP8 loop", "[gpu][hopper][quantized]") {
    Stream stream = stream_on_hopper();
    constexpr GemmSize up{1101, 1024, 256};
    const WeightFormat format = weight_format("fp8-block");
    const QuantizedTokens tokens({up.m, up.k}, format.input, 0, stream);
    const StoredWeight weight(RandomWeight(format, {2 * up.n, up.k}, DType::bf16, 1).stored, stream,
                              {.stride_multiple = 16});
    const Tensor d({up.m, 2 * up.n}, DType::bf16, stream);
    detail::sm90::Sm90Kernels kernels(device());
    const detail::GemmProblem as_many_tiles{.a = tokens.operand(DType::bf16),
                                            .b = weight.operand(DType::bf16).transposed(),
                                            .d = detail::Output{d}};
    REQUIRE(kernels.offer(as_many_tiles, device()).plans.at(0)->name() == "hopper-fp8");

    for (const char* name : {"fp8-block", "fp8-channel"}) {
        check_quantized({.formats = {weight_format(name)},
                         .dtype = DType::bf16,
                         .tokens = up.m,
                         .in = up.k,
                         .hidden = up.n * world().size(),
                         .out = 2 * up.n,
                         .options = {.overlap = Overlap::off, .inference = true, .policy = hopper}});
    }
}

}  // namespace weft::test

// Every plan that a device offers for operands with block scales, against what they stand for in fp64.

#include <cmath>
#include <deque>
#include <optional>

#include "gemm/autotuning.hpp"
#include "gemm/engine.hpp"
#include "gemm/prepared_gemm.hpp"
#include "layers/common/weight_formats.hpp"
#include "ops/gemm/block_scaled_operands.hpp"
#include "ops/gemm/gemm_case.hpp"
#include "support/catch.hpp"
#include "support/turns.hpp"

namespace weft::test {
namespace {

using detail::GemmProblem;

/// Tokens, and the weights that they are multiplied with. The tokens are FP8 if the format asks for that.
class ScaledFactors {
public:
    ScaledFactors(const WeightFormat& format, GemmSize size, DType dtype, Stream& stream)
        : format_(format),
          dtype_(dtype),
          stream_(stream),
          x_(random_matrix(size.m, size.k, dtype, 1)),
          plain_(x_, dtype, stream) {
        if (format.input != InputScaling::none) {
            tokens_.emplace(x_.shape(), format.input, 0x1.8p-8, stream).quantize(plain_, stream);
            x_ = tokens_->dequantized(stream);
        }
    }

    detail::Operand tokens() const { return tokens_ ? tokens_->operand(dtype_) : plain_; }

    /// A new weight as [k, n], and the tokens' product with it.
    std::pair<detail::Operand, Matrix> add_weight(std::int64_t n) {
        const RandomWeight weight(format_, {n, x_.width()}, dtype_, weights_.size() + 2);
        return {weights_.emplace_back(weight.stored, stream_).operand(dtype_).transposed(),
                matmul(x_, weight.weight.transposed())};
    }

private:
    WeightFormat format_;
    DType dtype_;
    Stream& stream_;
    Matrix x_;
    GuardedTensor plain_;
    std::optional<QuantizedTokens> tokens_;
    std::deque<StoredWeight> weights_;
};

/// Calls check(run) for each candidate, where run() queues it.
template <class Check>
void for_each_candidate(GemmProblem problem, Stream& stream, const Check& check) {
    problem.policy.tune = false;
    problem.simplify();
    detail::BlockScaleKernels::of(device());
    for (const auto& candidate : detail::GemmEngine::of(device()).candidates(problem, device())) {
        CAPTURE(candidate->name(), candidate->variant());
        const detail::SharedPlan plan = with_quantized_output(candidate, problem);
        plan->prepare(problem, stream);
        check([&] { plan->run(problem, stream); });
    }
}

/// Calls visit(format, size, dtype) on the rank whose turn it is. The sizes end inside and on blocks, with
/// rows that are and are not a multiple of 4.
template <class Visit>
void for_each_scaled_case(const Visit& visit) {
    for (const WeightFormat& format : all_formats()) {
        for (const auto& [size, dtype] : {std::pair(GemmSize{1, 128, 512}, DType::bf16),
                                          {GemmSize{on_gpu() ? 516 : 36, 256, 384}, DType::bf16},
                                          {GemmSize{39, 144, 272}, DType::f16},
                                          {GemmSize{6, 50, 140}, DType::bf16},
                                          {GemmSize{8, 128, 128}, DType::f32}}) {
            if (my_turn()) {
                CAPTURE(detail::describe(format), size.m, size.n, size.k, to_string(dtype));
                visit(format, size, dtype);
            }
        }
    }
}

/// Dequantising rounds both operands. FP8 tensor cores do not, but keep only about 14 bits of a sum.
Tolerance scaled_tolerance(DType dtype, int later_roundings) {
    return tolerance(dtype, 2 + later_roundings).at_scale(1);
}

Matrix nans_like(const TensorView& view) {
    return {view.size(0), view.size(1), std::nan("")};
}

void check_linear_epilogue(const WeightFormat& format, GemmSize size, DType dtype, const EpilogueCase& wanted,
                           Stream& stream) {
    CAPTURE(wanted.bias, wanted.residual, wanted.in_place, wanted.accumulate, wanted.f32_output,
            wanted.f32_vectors);
    ScaledFactors factors(format, size, dtype, stream);
    auto [weight, expected] = factors.add_weight(size.n);
    const Matrix bias = random_matrix(1, size.n, dtype, 10);
    const Matrix residual = random_matrix(size.m, size.n, dtype, 11);
    const Tensor bias_tensor = upload_vector(bias, wanted.f32_vectors ? DType::f32 : dtype, stream);
    const Tensor residual_tensor = upload(residual, dtype, stream);
    const GuardedTensor d({size.m, size.n}, wanted.f32_output ? DType::f32 : dtype, stream);
    LinearEpilogue epilogue;
    if (wanted.bias) {
        epilogue.bias = bias_tensor;
        expected = expected + bias;
    }
    if (wanted.residual) {
        epilogue.residual = wanted.in_place ? TensorView(d) : TensorView(residual_tensor);
        expected = expected + residual;
    }
    const Matrix result = wanted.accumulate ? expected + residual : expected;
    for_each_candidate({.a = factors.tokens(),
                        .b = weight,
                        .d = detail::Output{d, epilogue},
                        .accumulate = wanted.accumulate},
                       stream, [&](const auto& run) {
                           assign(d, wanted.in_place || wanted.accumulate ? residual : nans_like(d), stream);
                           run();
                           CHECK(matches(d, result, scaled_tolerance(dtype, 1), stream));
                       });
}

}  // namespace

TEST_CASE("every plan for block scales applies a linear epilogue", "[quantized][block-scale]") {
    Stream stream = device().make_stream();
    for_each_scaled_case([&](const WeightFormat& format, GemmSize size, DType dtype) {
        for (const EpilogueCase& wanted : {EpilogueCase{},
                                           {.bias = true, .residual = true},
                                           {.bias = true, .f32_vectors = true},
                                           {.residual = true, .in_place = true},
                                           {.residual = true, .accumulate = true},
                                           {.bias = true, .f32_output = true}}) {
            check_linear_epilogue(format, size, dtype, wanted, stream);
        }
    });
}

TEST_CASE("every plan for block scales takes several weights", "[quantized][block-scale]") {
    Stream stream = device().make_stream();
    for_each_scaled_case([&](const WeightFormat& format, GemmSize size, DType dtype) {
        ScaledFactors factors(format, size, dtype, stream);
        GemmProblem problem{.a = factors.tokens()};
        std::vector<std::pair<GuardedTensor, Matrix>> outputs;
        for (const std::int64_t n : {size.n, std::int64_t{16}, std::int64_t{128}, size.n}) {
            auto [weight, product] = factors.add_weight(n);
            outputs.emplace_back(GuardedTensor({size.m, n}, dtype, stream), std::move(product));
            problem.b.append(1, weight);
            problem.d.append(1, {outputs.back().first});
        }
        for_each_candidate(problem, stream, [&](const auto& run) {
            for (const auto& [d, product] : outputs) {
                assign(d, nans_like(d), stream);
            }
            run();
            for (const auto& [d, product] : outputs) {
                CHECK(matches(d, product, scaled_tolerance(dtype, 1), stream));
            }
        });
    });
}

TEST_CASE("every plan for block scales applies an activation, and quantises it", "[quantized][block-scale]") {
    Stream stream = device().make_stream();
    std::size_t turn = 0;
    for_each_scaled_case([&](const WeightFormat& format, GemmSize size, DType dtype) {
        for (const bool saves : {false, true}) {
            const Activation activation = gemm_activations[turn / 2 % std::size(gemm_activations)];
            const auto scaling = static_cast<InputScaling>(1 + turn++ / 3 % 4);
            CAPTURE(to_string(activation), scaling, saves);
            ScaledFactors factors(format, size, dtype, stream);
            const Shape shape{size.m, size.n};
            const Matrix bias = random_matrix(1, size.n, dtype, 10);
            const Tensor bias_tensor = upload_vector(bias, dtype, stream);
            const auto up = factors.add_weight(size.n);
            const auto gate = factors.add_weight(size.n);
            const bool gated = is_gated(activation);
            const Matrix z = up.second + bias;
            const Matrix h =
                gated ? multiplied(activated(activation, gate.second), z) : activated(activation, z);
            const GuardedTensor d(shape, dtype, stream);
            const GuardedTensor saved_z = saves ? GuardedTensor(shape, dtype, stream) : GuardedTensor();
            const GuardedTensor saved_g =
                saves && gated ? GuardedTensor(shape, dtype, stream) : GuardedTensor();
            const ActivationEpilogue epilogue{.activation = activation,
                                              .bias = bias_tensor,
                                              .pre_activation = saved_z,
                                              .gate_pre_activation = saved_g};
            GemmProblem problem{.a = factors.tokens(),
                                .b = up.first,
                                .d = detail::Output{d, epilogue},
                                .quantized_gate = gated ? std::optional(gate.first) : std::nullopt};
            std::vector<Matrix> outputs;
            for_each_candidate(problem, stream, [&](const auto& run) {
                for (const TensorView& output : {TensorView(d), TensorView(saved_z), TensorView(saved_g)}) {
                    if (output) {
                        assign(output, nans_like(d), stream);
                    }
                }
                run();
                CHECK(matches(d, h, scaled_tolerance(dtype, 3), stream));
                CHECK((!saved_z || matches(saved_z, z, scaled_tolerance(dtype, 1), stream)));
                CHECK((!saved_g || matches(saved_g, gate.second, scaled_tolerance(dtype, 1), stream)));
                outputs.push_back(download(d, stream));
            });

            // Whoever quantises, it is the same d.
            const QuantizedTokens next(shape, scaling, 0x1.8p-7, stream);
            problem.quantized_output = next.output();
            std::size_t index = 0;
            for_each_candidate(problem, stream, [&](const auto& run) {
                assign(next.values, nans_like(next.values), stream);
                assign(next.scales, nans_like(next.scales), stream);
                run();
                CHECK(matches(next.dequantized(stream), through_fp8(outputs.at(index++), scaling, 0x1.8p-7),
                              exact));
                CHECK(next.values.guards_intact(stream));
                CHECK(next.scales.guards_intact(stream));
            });
        }
    });
}

TEST_CASE("autotuning gives block scales valid data of its own, with products near 1",
          "[quantized][block-scale]") {
    Stream stream = device().make_stream();
    for (const WeightFormat& format : all_formats()) {
        CAPTURE(detail::describe(format));
        ScaledFactors factors(format, {32, 32, 1024}, DType::bf16, stream);
        const GuardedTensor d({32, 32}, DType::bf16, stream);
        const GuardedTensor g({32, 32}, DType::bf16, stream);
        const GemmProblem problem{.a = factors.tokens(),
                                  .b = factors.add_weight(32).first,
                                  .d = detail::Output{d, ActivationEpilogue{.activation = Activation::swiglu,
                                                                            .gate_pre_activation = g}},
                                  .policy = {.tune = false},
                                  .quantized_gate = factors.add_weight(32).first};
        const detail::ScratchProblem scratch(problem, stream);
        const detail::Operand& gate = scratch.problem.quantized_gate.value();
        CHECK(gate.values.data() != problem.quantized_gate.value().values.data());
        CHECK(gate.scale.data() != problem.quantized_gate.value().scale.data());
        detail::PreparedGemm(scratch.problem, stream).run(stream);
        const Matrix product =
            download(scratch.problem.epilogue<ActivationEpilogue>()->gate_pre_activation, stream);
        const double mean_square =
            column_sums(column_sums(multiplied(product, product)).transposed())(0, 0) / 1024;
        CHECK(mean_square > 0.25);
        CHECK(mean_square < 4);
    }
}

TEST_CASE("formats whose tensors look alike do not share a plan", "[quantized][block-scale]") {
    Stream stream = device().make_stream();
    using enum WeightType;
    // All have [2, 2] or [256, 2] scales. Tuning is on, and the size is worth it.
    for (const WeightFormat& format :
         {weight_format("fp8-block"),
          {.type = fp8, .block_out = 160, .block_in = 128, .input = InputScaling::block},
          {.type = fp8, .block_out = 128, .block_in = 160, .input = InputScaling::block},
          {.type = int4, .block_out = 1, .block_in = 128},
          {.type = fp4, .block_out = 1, .block_in = 128}}) {
        CAPTURE(detail::describe(format));
        ScaledFactors factors(format, {on_gpu() ? 2048 : 4, 256, 256}, DType::bf16, stream);
        const auto [weight, product] = factors.add_weight(256);
        const GuardedTensor d(product.shape(), DType::bf16, stream);
        detail::PreparedGemm({.a = factors.tokens(), .b = weight, .d = detail::Output{d}}, stream)
            .run(stream);
        CHECK(matches(d, product, scaled_tolerance(DType::bf16, 1), stream));
    }
}

}  // namespace weft::test

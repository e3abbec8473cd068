#include <weft/domino.hpp>
#include <weft/norm.hpp>

#include "gemm/dequantizing_plan.hpp"
#include "ops/gemm/gemm_case.hpp"
#include "ops/layers/layer_case.hpp"
#include "ops/layers/quantized/quantized_trial.hpp"
#include "reference/norm_reference.hpp"
#include "support/catch.hpp"

namespace weft::test {
namespace {

TEST_CASE("a quantised MLP matches its dequantised weights in every format and type", "[quantized]") {
    for (const WeightFormat& format : all_formats()) {
        for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
            check_quantized({.formats = {format}, .dtype = dtype, .bound = dtype == DType::f16});
        }
        check_quantized({.formats = {format}, .activation = Activation::gelu_tanh, .bound = true});
    }
}

TEST_CASE("a 16-bit MLP of whole FP8 blocks is right on every path", "[quantized]") {
    // On a GPU these suit cuBLASLt's scaled modes, with up and its gate as one GEMM.
    for (const WeightFormat& format : all_formats()) {
        for (const GemmPolicy& policy : every_path()) {
            for (const bool inference : {false, true}) {
                if (format.input != InputScaling::none) {
                    CAPTURE(policy.path, inference);
                    check_quantized({.formats = {format},
                                     .dtype = DType::bf16,
                                     .tokens = 21,
                                     .in = 640,
                                     .hidden = std::int64_t{256} * world().size(),
                                     .out = 144,
                                     .options = {.inference = inference, .policy = policy}});
                }
            }
        }
    }
}

TEST_CASE("a quantised MLP runs under every strategy and option", "[quantized]") {
    for (const char* name : {"fp8-block", "fp8-channel", "int4"}) {
        for (const Overlap overlap : strategies()) {
            for (const int variant : {0, 1, 2, 3}) {
                check_quantized({.formats = {weight_format(name)},
                                 .options = {.sequence_parallel = variant != 1,
                                             .overlap = overlap,
                                             .recompute = variant == 0 ? 0 : 2,
                                             .weight_only = variant == 3}});
            }
        }
        check_quantized({.formats = {weight_format(name)},
                         .dtype = DType::bf16,
                         .options = {.inference = true, .partial_sums = PartialSums::f32}});
    }
}

TEST_CASE("a quantised MLP takes no tokens, and leaves ranks without a block", "[quantized]") {
    for (const char* name : {"fp8-block", "fp8-tensor", "int4"}) {
        for (const std::int64_t tokens : {0, 1}) {
            for (const Overlap overlap : strategies()) {
                check_quantized({.formats = {weight_format(name)},
                                 .tokens = tokens,
                                 .hidden = 2,
                                 .options = {.overlap = overlap}});
            }
        }
    }
}

TEST_CASE("each weight of an MLP keeps a format of its own", "[quantized]") {
    const WeightFormat plain;
    const WeightFormat block = weight_format("fp8-block");
    const WeightFormat int4 = weight_format("int4");
    for (const std::vector<WeightFormat>& formats : {std::vector{plain, block, int4},
                                                     {block, plain, block},
                                                     {block, weight_format("fp8-channel"), plain},
                                                     {plain, plain, weight_format("mxfp4")}}) {
        check_quantized({.formats = formats, .options = {.recompute = 2}});
    }
}

TEST_CASE("an MLP's shards are whole blocks", "[quantized]") {
    const ParallelMlp mlp(world(),
                          {.in_features = 8,
                           .hidden_features = 300,
                           .parameters = {.gradients = false, .formats = {weight_format("fp8-block")}}});
    const std::vector<std::vector<Range>> by_size{
        {{0, 300}}, {{0, 256}, {256, 300}}, {{0, 128}, {128, 256}, {256, 300}}};
    const auto& ranges = by_size[static_cast<std::size_t>(std::min(world().size(), 3) - 1)];
    const Range own = world().rank() < 3 ? ranges[static_cast<std::size_t>(world().rank())] : Range{300, 300};
    CHECK(mlp.parameter("up.weight").shard.ranges[0] == own);
    CHECK(mlp.parameter("down.weight").shard.ranges[1] == own);
}

TEST_CASE("weights stay quantised, and pass through a bounded buffer", "[quantized][large]") {
    WEFT_SKIP_UNLESS(world().size() == 1, "one rank shows it");
    // In f32 every GEMM of the step takes several panels.
    const QuantizedCase large{
        .formats = {weight_format("int4")}, .tokens = 2, .in = 8192, .hidden = 1152, .out = 8192};
    const std::int64_t elements = 3 * large.in * large.hidden;
    Stream stream = device().make_stream();
    const std::int64_t before = device().memory_usage().in_use;
    QuantizedTrial trial(large, stream);
    const std::int64_t held = device().memory_usage().in_use - before;
    CHECK(held < (elements / 2 + elements / 128 * 5 / 2) * 104 / 100);  // With the activations, which are 3%.

    trial.step();  // A GPU's first step also tries its plans out.
    device().reset_peak_memory();
    trial.step();
    const std::int64_t workspace = on_gpu() ? std::int64_t{32} << 20 : 0;
    CHECK(device().memory_usage().peak - before - held <
          detail::most_dequantized_bytes(large.tokens) + workspace + (1 << 20));
    trial.check();
}

TEST_CASE("a quantised MLP takes a fused norm, and runs in Domino on its weights alone", "[quantized]") {
    Stream stream = device().make_stream();
    for (const char* name : {"fp8-block", "int4"}) {
        QuantizedTrial trial({.formats = {weight_format(name)}, .out = 140}, stream);
        const Tensor x = upload(random_matrix(6, 140, DType::f32, 1), DType::f32, stream);
        const Tensor dy = upload(random_matrix(6, 140, DType::f32, 2), DType::f32, stream);
        const auto blank = [&] { return GuardedTensor(x.shape(), DType::f32, stream); };
        const GuardedTensor y = blank(), normed = blank(), dx = blank(), domino_y = blank(),
                            domino_dx = blank();

        Norm norm(world(), {.features = 140, .epsilon = 1e-5F});
        Saved saved = trial.mlp().forward(
            x, y, stream,
            {.sequence_parallel = false, .residual = x, .norm = norm.into(normed), .weight_only = true});
        trial.mlp().backward(std::move(saved), dy, dx, stream, {.residual_gradient = dy});
        const Tolerance allowed = tolerance(DType::f32, 8);
        CHECK(matches(normed, NormReference(download(y, stream), Matrix(1, 140, 1), false, 1e-5).normed(),
                      allowed, stream));

        Domino stack({{.mlp = &trial.mlp()}});
        stack.backward(stack.forward(x, domino_y, stream), dy, domino_dx, stream);
        CHECK(matches(domino_y, download(y, stream), allowed, stream));
        CHECK(matches(domino_dx, download(dx, stream), allowed, stream));
    }
}

}  // namespace
}  // namespace weft::test

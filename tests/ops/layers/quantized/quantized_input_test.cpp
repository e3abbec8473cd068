// A norm that writes the next layer's FP8 input.

#include <cmath>
#include <functional>

#include <weft/fill.hpp>
#include <weft/norm.hpp>

#include "layers/common/weight_formats.hpp"
#include "ops/layers/layer_case.hpp"
#include "ops/layers/quantized/quantized_trial.hpp"
#include "support/catch.hpp"

namespace weft::test {
namespace {

/// A norm, and a column-parallel layer that reads its output.
struct NormedProjection {
    NormedProjection(const WeightFormat& format, DType dtype, const Shape& whole, bool scattered, Stream& on)
        : stream(on),
          sequence_parallel(scattered),
          own{scattered ? Partition::balanced(whole[0], world().size()).range(world().rank()).size()
                        : whole[0],
              whole[1]},
          norm(world(), {.features = whole[1], .dtype = dtype}),
          reader(world(),
                 {.in_features = whole[1],
                  .out_features = {16},
                  .dtype = dtype,
                  .parameters = {.gradients = false, .initializer = Initializer::none, .formats = {format}}}),
          normed(own, dtype, stream),
          y({whole[0], reader.features().size()}, dtype, stream),
          is_quantized(format.input != InputScaling::none) {
        RandomWeight(format, {16, whole[1]}, dtype, 1).load(reader, "0.", stream);
    }

    /// `write` runs the norm into `normed` and its argument. The layer must give the bits that it gives by
    /// itself, and not from `normed`.
    void check(const std::function<void(QuantizedInput&)>& write) {
        QuantizedInput fp8(reader, normed, stream);
        write(fp8);
        ForwardOptions options{
            .sequence_parallel = sequence_parallel, .inference = true, .policy = {.tune = false}};
        reader.forward(normed, y, stream, options);
        const Matrix expected = download(y, stream);
        fill(y, std::nan(""), stream);
        if (is_quantized) {
            fill(normed, std::nan(""), stream);
        }
        options.quantized_x = &fp8;
        reader.forward(normed, y, stream, options);
        CHECK(matches(y, expected, exact, stream));
    }

    Stream& stream;
    bool sequence_parallel;
    Shape own;
    Norm norm;
    ColumnParallelLinear reader;
    GuardedTensor normed;
    GuardedTensor y;
    bool is_quantized;
};

TEST_CASE("a norm writes the input that the next layer would quantise", "[quantized]") {
    Stream stream = device().make_stream();
    for (const WeightFormat& format : all_formats()) {
        // On a GPU: one warp for a row, several with a short last block, several rows to a thread block, and
        // rows that are not aligned.
        for (const Shape& shape : {Shape{1, 256}, {5, 4360}, {on_gpu() ? 2201 : 9, 1288}, {3, 140}}) {
            if (format.input == InputScaling::none && shape[0] > 1) {
                continue;
            }
            for (const auto& [dtype, sum_type] : {std::pair(DType::bf16, DType::bf16),
                                                  {DType::f16, DType::f16},
                                                  {DType::bf16, DType::f32},
                                                  {DType::f32, DType::f32}}) {
                CAPTURE(detail::describe(format), to_string(shape), to_string(dtype), to_string(sum_type));
                NormedProjection pair(format, dtype, shape, /*scattered=*/true, stream);
                const Tensor x = upload(random_matrix(pair.own[0], shape[1], dtype, 2), dtype, stream);
                const Tensor sum = upload(random_matrix(pair.own[0], shape[1], dtype, 3), sum_type, stream);
                pair.check([&](QuantizedInput& fp8) {
                    pair.norm.forward(x, pair.normed, stream,
                                      {.inference = true, .residual = sum, .sum = sum, .quantized = &fp8});
                });
            }
        }
    }
}

TEST_CASE("a norm in a reduction writes it under every strategy", "[quantized]") {
    Stream stream = device().make_stream();
    for (const char* name : {"fp8-block", "fp8-channel"}) {
        for (const Overlap overlap : strategies()) {
            for (const bool scattered : {true, false}) {
                CAPTURE(name, overlap, scattered);
                NormedProjection pair(weight_format(name), DType::bf16, {6, 512}, scattered, stream);
                RowParallelLinear before(world(),
                                         {.in_features = 64, .out_features = 512, .dtype = DType::bf16});
                const auto random = [&](std::int64_t width) {
                    return upload(random_matrix(6, width, DType::bf16, 4 + world().rank()), DType::bf16,
                                  stream);
                };
                const Tensor sum(pair.own, DType::bf16, stream);
                pair.check([&](QuantizedInput& fp8) {
                    before.forward(random(before.features().size()), sum, stream,
                                   {.sequence_parallel = scattered,
                                    .overlap = overlap,
                                    .inference = true,
                                    .norm = pair.norm.into(pair.normed, fp8)});
                });
                pair.check([&](QuantizedInput& fp8) {
                    pair.norm.reduce_and_forward(random(512), pair.normed, stream,
                                                 {.sequence_parallel = scattered,
                                                  .overlap = overlap,
                                                  .inference = true,
                                                  .quantized = &fp8});
                });
            }
        }
    }
}

TEST_CASE("MLPs in a row can share one quantised input", "[quantized]") {
    Stream stream = device().make_stream();
    for (const bool weight_only : {false, true}) {
        QuantizedTrial trial(
            {.formats = {weight_format("fp8-block")}, .dtype = DType::bf16, .in = 256, .out = 256}, stream);
        Norm norm(world(), {.features = 256, .dtype = DType::bf16});
        const auto three_steps = [&](bool shares) {
            const Tensor sum = upload(random_matrix(5, 256, DType::bf16, 1), DType::bf16, stream);
            const Tensor h(sum.shape(), DType::bf16, stream);
            QuantizedInput fp8(trial.mlp(), h, stream);
            norm.forward(sum, h, stream, {.inference = true, .quantized = shares ? &fp8 : nullptr});
            for (int step = 0; step < 3; ++step) {
                if (shares && !weight_only) {
                    fill(h, std::nan(""), stream);
                }
                trial.mlp().forward(h, sum, stream,
                                    {.sequence_parallel = false,
                                     .inference = true,
                                     .residual = sum,
                                     .norm = shares ? norm.into(h, fp8) : norm.into(h),
                                     .policy = {.tune = false},
                                     .weight_only = weight_only,
                                     .quantized_x = shares ? &fp8 : nullptr});
            }
            return download(sum, stream);
        };
        const Matrix expected = three_steps(false);
        CHECK(matches(three_steps(true), expected, exact));
    }
}

TEST_CASE("a quantised input is refused where it would be wrong", "[quantized]") {
    Stream stream = device().make_stream();
    const auto make = [&](const WeightFormat& format) {
        return NormedProjection(format, DType::bf16, {4, 256}, /*scattered=*/false, stream);
    };
    const WeightFormat fixed{.type = WeightType::fp8, .input = InputScaling::fixed};
    NormedProjection pair = make(fixed);
    const Tensor other = upload(Matrix(4, 256, 1), DType::bf16, stream);
    QuantizedInput fp8(pair.reader, pair.normed, stream);
    const auto read = [&](NormedProjection& by, const TensorView& x) {
        by.reader.forward(x, by.y, stream, {.sequence_parallel = false, .quantized_x = &fp8});
    };
    CHECK_THROWS_NAMING(read(pair, pair.normed), InvalidArgument, "no norm has written quantized_x");
    CHECK_THROWS_NAMING(pair.norm.forward(pair.normed, other, stream, {.quantized = &fp8}), InvalidArgument,
                        "quantized was made for another tensor than normed");
    pair.norm.forward(other, pair.normed, stream, {.quantized = &fp8});
    CHECK_THROWS_NAMING(read(pair, other), InvalidArgument, "quantized_x was made for another tensor than x");
    for (const WeightFormat& format : {fixed, weight_format("fp8-block"), weight_format("int4")}) {
        NormedProjection stranger = make(format);
        CHECK_THROWS_NAMING(read(stranger, pair.normed), InvalidArgument, "scale their input in another way");
    }
    CHECK_THROWS_NAMING(QuantizedInput(std::vector<LinearTensors>(), other, stream), InvalidArgument,
                        "no weights");
    CHECK_THROWS_NAMING(QuantizedInput(std::vector{LinearTensors{.format = fixed}}, other, stream),
                        InvalidArgument, "input_scale");
    const QuantizedInput taker = std::move(fp8);
    CHECK_THROWS_NAMING(read(pair, pair.normed), InvalidArgument, "quantized_x has been moved from");
}

}  // namespace
}  // namespace weft::test

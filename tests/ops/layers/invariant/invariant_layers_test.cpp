#include <array>
#include <optional>

#include <weft/fill.hpp>
#include <weft/linear.hpp>
#include <weft/linear_cross_entropy.hpp>
#include <weft/mlp.hpp>
#include <weft/sampling.hpp>

#include "ops/layers/invariant/batches.hpp"

namespace weft::test {
namespace {

/// What may follow a reduction.
struct Ending {
    Ending(RandomCase& random, DType working_type, std::int64_t features)
        : dtype(working_type),
          residual(random_matrix(pool_size(), features, dtype, random.seed(), 0.1)),
          has_residual(random.coin()),
          partial_sums(random.one_in(3) ? PartialSums::f32 : PartialSums::same),
          sum_type(random.one_in(4) ? DType::f32 : dtype),
          kind(random.among({NormKind::rms, NormKind::layer})) {}

    /// y and its norm, which is fused in batches of an even size, and wherever y is wider.
    template <class Forward>
    std::vector<HeldResult> run(const Batch& batch, const Forward& forward) const {
        const Tensor y = batch.upload_own(residual, sum_type);
        const Tensor normed = batch.make_own(residual.width(), dtype);
        Norm norm = random_norm(batch.group, residual.width(), kind, dtype);
        ForwardOptions options = batch.options;
        options.residual = has_residual ? static_cast<const TensorView&>(y) : TensorView();
        options.partial_sums = partial_sums;
        if (batch.size() % 2 == 0 || sum_type != dtype) {
            options.norm = norm.into(normed);
        }
        forward(y, options);
        if (!options.norm) {
            norm.forward(y, normed, batch.stream, {.sequence_parallel = false, .inference = true});
        }
        return {batch.own_result(y), batch.own_result(normed)};
    }

    DType dtype;
    Matrix residual;
    bool has_residual;
    PartialSums partial_sums;
    DType sum_type;
    NormKind kind;
};

Model draw_row_layer(RandomCase& random, DType dtype, std::int64_t k) {
    const LinearOptions options{.in_features = k,
                                .out_features = invariant_width(random, on_gpu() ? 600 : 48),
                                .dtype = dtype,
                                .bias = random.coin(),
                                .parameters = sliced_parameters(random.seed())};
    const Matrix x = random_matrix(pool_size(), options.in_features, dtype, random.seed());
    const Ending ending(random, dtype, options.out_features);
    return [=](const Batch& batch) {
        RowParallelLinear layer(batch.group, options);
        const Tensor input = upload(batch.all_of(x).columns(layer.features()), dtype, batch.stream);
        return ending.run(batch, [&](const TensorView& y, const ForwardOptions& call) {
            layer.forward(input, y, batch.stream, call);
        });
    };
}

Model mlp_model(RandomCase& random, const MlpOptions& options, bool weight_only = false) {
    const Matrix x = random_matrix(pool_size(), options.in_features, options.dtype, random.seed());
    const Ending ending(random, options.dtype, options.in_features);
    return [=](const Batch& batch) {
        ParallelMlp layer(batch.group, options);
        const Tensor input = batch.upload_own(x, options.dtype);
        return ending.run(batch, [&](const TensorView& y, ForwardOptions call) {
            call.weight_only = weight_only;
            layer.forward(input, y, batch.stream, call);
        });
    };
}

Model draw_mlp(RandomCase& random, DType dtype, std::int64_t k) {
    using enum Activation;
    MlpOptions options{.in_features = invariant_width(random, on_gpu() ? 600 : 40),
                       .hidden_features = k,
                       .activation = random.among({gelu_tanh, gelu, relu, swiglu, swiglu, geglu}),
                       .dtype = dtype,
                       .up_bias = random.coin(),
                       .down_bias = random.coin(),
                       .parameters = sliced_parameters(random.seed())};
    options.parameters.layout = random.one_in(4) ? WeightLayout::in_out : WeightLayout::out_in;
    options.parameters.dtype = random.one_in(4) ? DType::f32 : dtype;
    return mlp_model(random, options);
}

/// Q, K and V, whose heads have replicas on more than two ranks; or two plain weights, one with an adapter.
Model draw_column_layer(RandomCase& random, DType dtype, std::int64_t k) {
    ColumnLinearOptions options{.in_features = k,
                                .out_features = {256, 32, 32},
                                .dtype = dtype,
                                .bias = random.coin(),
                                .kv_heads = 2,
                                .parameters = sliced_parameters(random.seed())};
    if (random.coin()) {
        options.out_features = {200, 72};
        options.kv_heads = 0;
        options.multiple_of = 8;
        options.parameters.whole_slices = random.coin();
        options.parameters.adapters = {{.rank = 16, .gradients = false}, {}};
    }
    const Matrix x = random_matrix(pool_size(), options.in_features, dtype, random.seed());
    return [=](const Batch& batch) {
        ColumnParallelLinear layer(batch.group, options);
        if (const Parameter* factor = layer.find_parameter("0.lora_b")) {
            fill_normal(factor->value, 0, 0.25F, batch.stream, {.shard = factor->shard});
        }
        std::vector<Tensor> ys;
        for (std::size_t j = 0; j < options.out_features.size(); ++j) {
            ys.emplace_back(Shape{batch.size(), layer.features(j).size()}, dtype, batch.stream);
        }
        layer.forward(batch.upload_own(x, dtype), {ys.begin(), ys.end()}, batch.stream, batch.options);
        std::vector<HeldResult> results;
        for (std::size_t j = 0; j < ys.size(); ++j) {
            results.push_back(batch.whole_result(ys[j], layer.features(j).begin));
        }
        return results;
    };
}

/// Both forms of the loss, with ignored targets.
Model draw_loss(RandomCase& random, DType dtype, std::int64_t k) {
    ColumnLinearOptions options{.in_features = invariant_width(random, 40),
                                .out_features = {2 * k},
                                .dtype = dtype,
                                .bias = random.coin(),
                                .multiple_of = random.among({1, 8}),
                                .parameters = {.initializer = Initializer::uniform, .seed = random.seed()}};
    options.parameters.whole_slices = random.one_in(3);
    const Matrix x = random_matrix(pool_size(), options.in_features, dtype, random.seed(), 4);
    Matrix targets =
        random_integers(pool_size(), 1, 0, static_cast<int>(options.out_features[0]) - 1, random.seed());
    targets(3, 0) = -100;
    const float smoothing = random.among({0.0F, 0.1F, 1.0F});
    const bool f32_logits = random.coin();
    return [=](const Batch& batch) {
        Stream& stream = batch.stream;
        const ForwardOptions& call = batch.options;
        ColumnParallelLinear head(batch.group, options);
        const Tensor input = batch.upload_own(x, dtype);
        const Tensor ids = upload_vector(batch.all_of(targets).transposed(), DType::i32, stream);
        const Tensor logits({batch.size(), head.features().size()}, f32_logits ? DType::f32 : dtype, stream);
        const Tensor apart({batch.size()}, DType::f32, stream);
        head.forward(input, logits, stream, call);
        cross_entropy_forward(batch.group, head.partition(), logits, ids, apart, stream,
                              {.label_smoothing = smoothing, .invariant = call.policy.invariant});

        const Tensor fused({batch.size()}, DType::f32, stream);
        const Tensor weights = call.inference ? Tensor() : upload_vector(Matrix(1, 1, 1), DType::f32, stream);
        const Tensor dx = call.inference ? Tensor() : batch.make_own(options.in_features, dtype);
        linear_cross_entropy(head, input, ids, weights, fused, dx, stream,
                             {.loss = {.label_smoothing = smoothing},
                              .max_logit_bytes = pool_size() * 4000,
                              .f32_logits = f32_logits,
                              .sequence_parallel = call.sequence_parallel,
                              .token_partition = call.token_partition,
                              .overlap = call.overlap,
                              .policy = call.policy});
        if (call.policy.invariant) {
            CHECK(matches(fused, download(apart, stream), exact, stream));
        }
        return std::vector{batch.whole_result(apart), batch.whole_result(fused)};
    };
}

void check_models(int cases, Model (*draw)(RandomCase&, DType, std::int64_t)) {
    need_invariance();
    for_random_cases(cases, [&](RandomCase& random) {
        const DType dtype = invariant_type(random);
        // The length of the long sum. Sometimes fewer than 8 slices have features.
        const std::int64_t k = invariant_width(random, random.one_in(4) ? 400 : 2400);
        check_invariant(random, draw(random, dtype, k), tolerance(dtype, 8));
    });
}

TEST_CASE("an invariant row layer and its norm keep their bits", "[invariant]") {
    check_models(16, draw_row_layer);
}

TEST_CASE("an invariant row layer keeps the sign of a zero", "[invariant]") {
    need_invariance();
    for_random_cases(1, [](RandomCase& random) {
        // Each slice's sum is too small for f16, and rounds to -0. With k = 384, five slices are empty.
        for (const std::int64_t k : {1024, 384}) {
            const auto model = [&](const Batch& batch) {
                const Range own = slice_partition(k, batch.group.size()).range(batch.group.rank());
                const Tensor x = upload(Matrix(batch.size(), own.size(), 0x1p-20), DType::f16, batch.stream);
                const Tensor weight = upload(Matrix(16, own.size(), -0x1p-20), DType::f16, batch.stream);
                const Tensor y = batch.make_own(16, DType::f16);
                row_linear_forward(batch.group, x, {.weight = weight, .sliced_features = k}, y, batch.stream,
                                   batch.options);
                return std::vector{batch.own_result(y)};
            };
            check_invariant(random, model, exact);
        }
    });
}

TEST_CASE("an invariant MLP and its norm keep their bits", "[invariant]") {
    check_models(12, draw_mlp);
}

TEST_CASE("an invariant column layer keeps its bits", "[invariant]") {
    check_models(4, draw_column_layer);
}

TEST_CASE("an invariant output layer keeps the bits of its losses", "[invariant]") {
    check_models(6, draw_loss);
}

TEST_CASE("an invariant MLP with quantised weights keeps its bits", "[invariant]") {
    need_invariance();
    for_random_cases(1, [](RandomCase& random) {
        for (const char* name : {"fp8-tensor", "fp8-block", "fp8-channel", "int4", "mxfp4"}) {
            INFO(name);
            MlpOptions options{.in_features = 128,
                               .hidden_features = 128 * random.between(7, 10),
                               .activation = on_gpu() ? Activation::swiglu : Activation::relu,
                               .dtype = invariant_type(random),
                               .parameters = sliced_parameters(random.seed())};
            const InputScaling scaling = options.parameters.formats.emplace_back(weight_format(name)).input;
            // A last bit of the activation can move an FP8 input by a whole step.
            const Tolerance near = tolerance(
                scaling != InputScaling::none && scaling != InputScaling::token ? DType::bf16 : options.dtype,
                8);
            check_invariant(random, mlp_model(random, options, scaling == InputScaling::token), near);
        }
    });
}

TEST_CASE("an invariant embedding keeps its bits, even those of a zero", "[invariant]") {
    need_invariance();
    for_random_cases(1, [](RandomCase& random) {
        const DType dtype = invariant_type(random);
        Matrix table = random_matrix(300, 16, dtype, random.seed());
        const Matrix ids = random_integers(pool_size(), 1, 0, 299, random.seed());
        for (std::int64_t id = 0; id < table.height(); ++id) {
            table(id, 5) = -0.0;
        }
        Ending ending(random, dtype, table.width());
        ending.has_residual = false;
        const auto model = [&](const Batch& batch) {
            const Partition vocabulary = Partition::balanced(table.height(), batch.group.size());
            const Tensor weight =
                upload(table.rows(vocabulary.range(batch.group.rank())), dtype, batch.stream);
            const Tensor input = upload_vector(batch.all_of(ids).transposed(), DType::i64, batch.stream);
            return ending.run(batch, [&](const TensorView& y, const ForwardOptions& call) {
                embedding_forward(batch.group, vocabulary, input, weight, y, batch.stream, call);
            });
        };
        check_invariant(random, model, exact);
    });
}

TEST_CASE("without the option, the same comparisons find other bits", "[invariant]") {
    WEFT_SKIP_UNLESS(world().size() > 1 && world().size() <= 8, "needs 2 to 8 ranks");
    for (const auto draw : {draw_row_layer, draw_mlp, draw_loss}) {
        std::int64_t differences = 0;
        for_random_cases(4, [&](RandomCase& random) {
            differences += differences_without_option(random, draw(random, DType::bf16, 2304));
        });
        CHECK(differences > 0);
    }
}

}  // namespace
}  // namespace weft::test

#include <utility>

#include <weft/moe.hpp>

#include "bench/synthetic/synthetic_group.hpp"
#include "ops/layers/invariant/batches.hpp"

namespace weft::test {
namespace {

/// y with a residual, and the weights that the router chose.
Model moe_model(RandomCase& random, const MoeOptions& options, PartialSums partial_sums = PartialSums::same) {
    const Matrix x = random_matrix(pool_size(), options.features, options.dtype, random.seed());
    const Matrix residual = random_matrix(pool_size(), options.features, options.dtype, random.seed(), 0.1);
    const bool has_residual = random.coin();
    return [=](const Batch& batch) {
        ParallelMoe layer(batch.group, options);
        const Tensor y = batch.upload_own(residual, options.dtype);
        const Tensor weights = batch.make_own(options.routing.top_k, DType::f32);
        ForwardOptions call = batch.options;
        call.residual = has_residual ? static_cast<const TensorView&>(y) : TensorView();
        call.partial_sums = partial_sums;
        layer.forward(batch.upload_own(x, options.dtype), y, batch.stream, call, {.chosen_weights = weights});
        return std::vector{batch.own_result(y), batch.own_result(weights)};
    };
}

/// Sometimes fewer than 8 slices have experts, or hidden features.
MoeOptions draw_moe(RandomCase& random, ExpertSplit split, DType dtype) {
    const bool splits_hidden = split == ExpertSplit::hidden;
    MoeOptions options{.features = invariant_width(random, 40),
                       .hidden_features = invariant_width(random, splits_hidden ? 1400 : 40),
                       .routing = {.experts = random.between(3, splits_hidden ? 5 : 21), .top_k = 3},
                       .activation = random.among({Activation::swiglu, Activation::gelu}),
                       .dtype = dtype,
                       .expert_bias = random.coin(),
                       .split = split,
                       .parameters = sliced_parameters(random.seed())};
    if (random.coin()) {
        options.shared_hidden_features = invariant_width(random, 1400);
        options.shared_router = random.coin();
    }
    return options;
}

TEST_CASE("an invariant mixture of experts keeps its bits", "[invariant]") {
    need_invariance();
    for (const ExpertSplit split : {ExpertSplit::experts, ExpertSplit::hidden}) {
        for_random_cases(5, [&](RandomCase& random) {
            const DType dtype = random.compute_type();
            const PartialSums partial_sums = random.one_in(3) ? PartialSums::f32 : PartialSums::same;
            check_invariant(random, moe_model(random, draw_moe(random, split, dtype), partial_sums),
                            tolerance(dtype, 8));
        });
    }
}

TEST_CASE("an invariant router keeps its bits among many experts", "[invariant]") {
    need_invariance();
    for_random_cases(1, [](RandomCase& random) {
        const MoeOptions options{.features = on_gpu() ? 1024 : 64,
                                 .hidden_features = 16,
                                 .routing = {.experts = on_gpu() ? 256 : 64, .top_k = 8},
                                 .dtype = DType::bf16,
                                 .parameters = sliced_parameters(random.seed())};
        check_invariant(random, moe_model(random, options), tolerance(DType::bf16, 8));
    });
}

TEST_CASE("invariant experts with quantised weights keep their bits", "[invariant]") {
    need_invariance();
    for_random_cases(1, [](RandomCase& random) {
        for (const auto& [name, split] : {std::pair("fp8-block", ExpertSplit::hidden),
                                          {"int4", ExpertSplit::hidden},
                                          {"mxfp4", ExpertSplit::experts}}) {
            INFO(name);
            MoeOptions options{.features = 128,
                               .hidden_features = 384,
                               .routing = {.experts = 3, .top_k = 2},
                               .activation = Activation::relu,
                               .dtype = DType::bf16,
                               .shared_hidden_features = 256,
                               .split = split,
                               .parameters = sliced_parameters(random.seed())};
            options.parameters.formats = {weight_format(name)};
            check_invariant(random, moe_model(random, options), tolerance(DType::bf16, 8));
        }
    });
}

TEST_CASE("without the option, experts give other bits", "[invariant]") {
    WEFT_SKIP_UNLESS(world().size() > 1 && world().size() <= 8, "needs 2 to 8 ranks");
    for (const ExpertSplit split : {ExpertSplit::experts, ExpertSplit::hidden}) {
        std::int64_t differences = 0;
        for_random_cases(1, [&](RandomCase& random) {
            MoeOptions options = draw_moe(random, split, DType::bf16);
            options.shared_hidden_features = 1024;
            differences += differences_without_option(random, moe_model(random, options));
        });
        CHECK(differences > 0);
    }
}

TEST_CASE("experts that are not in whole slices are refused by name", "[invariant]") {
    Stream stream = device().make_stream();
    const bench::SyntheticGroup three(device(), {.size = 3, .shard_bytes = 1024});
    const auto forward = [&](const MoeOptions& options) {
        ParallelMoe(three.group(), options)
            .forward(Tensor({1, 8}, DType::f32, stream), Tensor({1, 8}, DType::f32, stream), stream,
                     {.sequence_parallel = false, .policy = {.invariant = true}});
    };
    MoeOptions options{.features = 8, .hidden_features = 1024, .routing = {.experts = 16, .top_k = 2}};
    CHECK_THROWS_NAMING(forward(options), InvalidArgument, "policy.invariant", "16 experts", "whole_slices");
    options.split = ExpertSplit::hidden;
    CHECK_THROWS_NAMING(forward(options), InvalidArgument, "policy.invariant", "down.weight", "whole_slices");
    options.split = ExpertSplit::experts;
    options.routing.experts = 8;
    options.shared_hidden_features = 1024;
    CHECK_THROWS_NAMING(forward(options), InvalidArgument, "policy.invariant", "shared.down.weight");
}

}  // namespace
}  // namespace weft::test

// The arithmetic of the slices, the bound on memory, and what the option refuses.

#include <algorithm>
#include <cmath>

#include <weft/copy.hpp>
#include <weft/domino.hpp>
#include <weft/fill.hpp>
#include <weft/sampling.hpp>
#include <weft/tiled_matmul.hpp>
#include <weft/vocabulary.hpp>

#include "bench/synthetic/synthetic_group.hpp"
#include "layers/common/working_input.hpp"
#include "ops/layers/invariant/batches.hpp"
#include "pipeline/invariant/sliced_reduction.hpp"

namespace weft::test {
namespace {

const ForwardOptions invariantly{
    .sequence_parallel = false, .inference = true, .policy = {.invariant = true}};

TEST_CASE("slices are whole units of 128 features, and ranks hold runs of them", "[invariant]") {
    const auto sizes = [](std::initializer_list<std::int64_t> list) { return Partition::from_sizes(list); };
    CHECK(slice_partition(14336, 3) == sizes({5376, 5376, 3584}));
    CHECK(slice_partition(11008, 8) == sizes({1408, 1408, 1408, 1408, 1408, 1408, 1280, 1280}));
    CHECK(slice_partition(300, 5) == sizes({256, 44, 0, 0, 0}));
    CHECK_THROWS_NAMING(slice_partition(1024, 9), InvalidArgument, "ranks is 9", "1 to 8");
    CHECK_THROWS_NAMING(slice_partition(-1, 2), InvalidArgument, "features is -1");
}

TEST_CASE("an invariant row layer rounds each slice once, and then their sum", "[invariant]") {
    need_invariance();
    Stream stream = device().make_stream();
    constexpr std::int64_t k = 1416;
    // Whole numbers, whose sums are exact in fp32 but not in bf16. There are enough for two collectives.
    const Matrix x = random_integers(300, k, -9, 9, 1);
    const Matrix weight = random_integers(480, k, -9, 9, 2);
    const Matrix bias = random_integers(1, 480, -9, 9, 3);
    const Range own = slice_partition(k, world().size()).range(world().rank());
    const Tensor own_weight = upload(weight.columns(own), DType::bf16, stream);
    const Tensor own_bias = upload_vector(bias, DType::bf16, stream);
    const Tensor y({x.height(), weight.height()}, DType::bf16, stream);
    const Range sample{143, 157};
    for (const PartialSums partial_sums : {PartialSums::same, PartialSums::f32}) {
        Matrix sum(sample.size(), weight.height());
        for (int slice = 0; slice < 8; ++slice) {
            const Range part = slice_partition(k, 8).range(slice);
            sum = std::move(sum) + rounded(matmul(x.block(sample, part), weight.columns(part).transposed()),
                                           partial_sums == PartialSums::f32 ? DType::f32 : DType::bf16);
        }
        ForwardOptions options = invariantly;
        options.overlap = Overlap::off;
        options.partial_sums = partial_sums;
        row_linear_forward(world(), upload(x.columns(own), DType::bf16, stream),
                           {.weight = own_weight, .bias = own_bias, .sliced_features = k}, y, stream,
                           options);
        CHECK(matches(y.rows(sample), rounded(sum + bias, DType::bf16), exact, stream));
    }
}

TEST_CASE("a sliced reduction takes as many rounds as its memory needs", "[invariant]") {
    WEFT_SKIP_UNLESS(world().size() <= 8, "the option takes at most 8 ranks");
    for_random_cases(32, [](RandomCase& random) {
        using namespace detail;
        const Group& group = random.group();
        Stream& stream = random.stream();
        constexpr std::int64_t width = 24;
        const std::uint64_t seed = random.seed();
        const Spread spread = random.among({Spread::scattered, Spread::replicated});
        OverlapRequest request = hidden_if(random.one_in(4), random.overlap());
        const std::int64_t most_bytes = random.between(64, 256) * width * size_of(DType::f32);
        random.delay();
        const Partition owned = random.partition(40);

        // Slice s gives the columns from s * width on.
        const Matrix terms = random_integers(owned.total(), slice_count * width, -99, 99, seed);
        Matrix expected = random_integers(owned.total(), width, -99, 99, seed + 1);
        const Range own = spread == Spread::scattered ? owned.range(group.rank()) : Range{0, owned.total()};
        const GuardedTensor y(expected.rows(own), DType::f32, stream);
        for (std::int64_t slice = 0; slice < slice_count; ++slice) {
            expected = std::move(expected) + terms.columns({slice * width, (slice + 1) * width});
        }
        const Tensor source = upload(terms, DType::f32, stream);
        const Tokens tokens =
            Tokens::of_whole(Check("test", device()), group, {spread, {}, owned}, "terms", source);
        const Tensor norm_weight = upload_vector(Matrix(1, width, 1), DType::f32, stream);
        const Tensor normed({own.size(), width}, DType::f32, stream);
        const LinearTensors reader{.format = weight_format("fp8-channel")};
        WorkingInput in_fp8(normed, {&reader, 1}, false, stream);
        const ReduceJob job{.y = y,
                            .addends = {.residual = y},
                            .norm = {.weight = norm_weight,
                                     .normed = normed,
                                     .epsilon = 1,
                                     .quantized = in_fp8.leave_to_norm()},
                            .in_slices = true};

        SlicedReduction reduction(choose_reduction(tokens, job, request, stream), tokens, job, request,
                                  stream, most_bytes);
        const auto pieces = reduction.pieces();
        std::vector<std::int64_t> bytes_by_round(pieces.empty() ? 1 : pieces.back().round + 1);
        reduction.run(stream, [&](std::size_t index) {
            const SlicedReduction::Piece& piece = pieces[index];
            bytes_by_round[piece.round] += piece.terms.bytes();
            const Range slices = slices_of_rank(group.size(), group.rank());
            copy(source.rows(piece.rows).columns({slices.begin * width, slices.end * width}),
                 piece.terms.columns({0, slices.size() * width}), stream);
        });
        reduction.finish(stream);
        CHECK(matches(y, expected.rows(own), exact, stream));
        const auto scales = [&] { return download(in_fp8.operand(in_fp8.rows()).scale, stream); };
        const Matrix fused_scales = scales();
        const Matrix fused_norm = download(normed, stream);
        apply_norm(y, job.norm, stream);
        CHECK(matches(normed, fused_norm, exact, stream));
        CHECK(matches(scales(), fused_scales, exact));
        CHECK(std::ranges::max(bytes_by_round) <= most_bytes);
        random.end_delays();
    });
}

TEST_CASE("the extra memory of one rank does not grow with the tokens", "[invariant]") {
    need_invariance();
    if (world().rank() > 0) {
        return;
    }
    Stream stream = device().make_stream();
    constexpr std::int64_t tokens = 520;  // Their slices' sums in f32 would take 130 MiB.
    Linear layer(device(), {.in_features = 8, .out_features = 8192, .dtype = DType::bf16});
    const Tensor x({tokens, 8}, DType::bf16, stream);
    fill_normal(x, 0, 1, stream);
    const Tensor y({tokens, 8192}, DType::bf16, stream);
    const Tensor last({1, 8192}, DType::bf16, stream);
    ForwardOptions options = invariantly;
    options.policy.tune = false;
    options.partial_sums = PartialSums::f32;
    layer.forward(x.rows({tokens - 1, tokens}), last, stream, options);
    if (on_gpu()) {
        layer.forward(x, y, stream, options);  // A first call tries its kernels on scratch memory.
    }
    device().reset_peak_memory();
    layer.forward(x, y, stream, options);
    CHECK(device().memory_usage().peak - device().memory_usage().in_use <= detail::most_slice_bytes);
    CHECK(matches(y.rows({tokens - 1, tokens}), download(last, stream), exact, stream));
}

TEST_CASE("an invariant loss has the usual gradient, and the usual answer to logits that are not finite",
          "[invariant]") {
    Stream stream = device().make_stream();
    const Partition vocabulary = Partition::balanced(50, world().size());
    Matrix values = random_matrix(6, 50, DType::f32, 1, 3);
    values(1, 49) = -infinity;
    values(2, 7) = -infinity;  // Its target.
    values(3, 0) = std::nan("");
    values(4, 20) = -1e9;
    const Tensor logits = upload(values.columns(vocabulary.range(world().rank())), DType::f32, stream);
    const Tensor targets = upload_vector(Matrix(1, 6, 7), DType::i32, stream);
    const Tensor one = upload_vector(Matrix(1, 1, 1), DType::f32, stream);
    for (const float smoothing : {0.0F, 0.25F}) {
        std::vector<Matrix> results;
        for (const bool invariant : {false, true}) {
            const Tensor losses({6}, DType::f32, stream);
            const Tensor gradient(logits.shape(), DType::f32, stream);
            cross_entropy_backward(
                cross_entropy_forward(world(), vocabulary, logits, targets, losses, stream,
                                      {.label_smoothing = smoothing, .invariant = invariant}),
                one, gradient, stream);
            results.push_back(download(losses, stream));
            results.push_back(download(gradient.rows({0, 3}), stream));
        }
        for (std::int64_t token = 0; token < 6; ++token) {
            const double usual = results[0](0, token);
            const double loss = results[2](0, token);
            INFO("token " << token << ": " << loss << " beside " << usual);
            CHECK(
                (std::isnan(usual) ? std::isnan(loss) : loss == usual || std::abs(loss / usual - 1) < 1e-6));
        }
        CHECK(matches(results[3], results[1], tolerance(DType::f32).at_scale(0.1)));
    }
}

/// One token through a layer of 128 outputs.
template <class AnyLayer>
void forward_one(AnyLayer&& layer, std::int64_t inputs) {
    Stream stream = device().make_stream();
    layer.forward(Tensor({1, inputs}, DType::f32, stream), Tensor({1, 128}, DType::f32, stream), stream,
                  invariantly);
}

TEST_CASE("what cannot be invariant is refused by name", "[invariant]") {
    Stream stream = device().make_stream();
    const auto mlp = [](const Group& group, std::int64_t hidden, ParameterOptions parameters) {
        parameters.gradients = false;
        return ParallelMlp(group, {.in_features = 128, .hidden_features = hidden, .parameters = parameters});
    };
    const Group alone = Group::alone(device());
    const bench::SyntheticGroup three(device(), {.size = 3, .shard_bytes = 1024});
    const bench::SyntheticGroup nine(device(), {.size = 9, .shard_bytes = 1024});

    CHECK_THROWS_NAMING(forward_one(mlp(nine.group(), 1024, {}), 128), InvalidArgument, "policy.invariant",
                        "at most 8 ranks", "has 9");
    CHECK_THROWS_NAMING(mlp(nine.group(), 1024, {.whole_slices = true}), InvalidArgument, "whole_slices",
                        "at most 8 ranks");
    CHECK_THROWS_NAMING(forward_one(mlp(three.group(), 1024, {}), 128), InvalidArgument, "whole slices",
                        "down.weight", "parameters.whole_slices");
    CHECK_THROWS_NAMING(ParallelMlp(alone, {.in_features = 8,
                                            .hidden_features = 960,
                                            .multiple_of = 96,
                                            .parameters = {.whole_slices = true}}),
                        InvalidArgument, "whole_slices", "hidden_features", "run of 96");
    const LinearOptions shifted{.in_features = 1024, .out_features = 128, .features = Range{384, 768}};
    CHECK_THROWS_NAMING(forward_one(RowParallelLinear(three.group(), shifted), 384), InvalidArgument,
                        "whole slices");

    CHECK_THROWS_NAMING(forward_one(mlp(alone, 256, {.formats = {weight_format("fp8-channel")}}), 128),
                        InvalidArgument, "down.weight", "by token", "weight_only");
    const WeightFormat wide_groups{.type = WeightType::int4, .block_out = 1, .block_in = 256};
    CHECK_THROWS_NAMING(forward_one(mlp(alone, 1024, {.formats = {wide_groups}}), 128), InvalidArgument,
                        "down.weight", "inside a block of scales");
    CHECK_THROWS_NAMING(forward_one(mlp(alone, 256, {.adapters = {{.rank = 4}}}), 128), InvalidArgument,
                        "down.weight", "adapter");
    const ColumnLinearOptions small_heads{
        .in_features = 128,
        .out_features = {192, 192, 192},
        .kv_heads = 3,
        .parameters = {.gradients = false, .formats = {weight_format("fp8-block")}}};
    CHECK_THROWS_NAMING(forward_one(ColumnParallelLinear(three.group(), small_heads), 128), InvalidArgument,
                        "heads cut the blocks", "0.weight");

    const Tensor x({4, 4}, DType::f32, stream);
    const Tensor y({4, 4}, DType::f32, stream);
    CHECK_THROWS_NAMING(
        row_linear_forward(three.group(), x, {.weight = x, .sliced_features = 1024}, y, stream, invariantly),
        InvalidArgument, "[0, 384)", "has 4");
    CHECK_THROWS_NAMING(row_linear_forward_unreduced(alone, x, {.weight = x}, y, stream, invariantly),
                        InvalidArgument, "policy.invariant", "unreduced");
    CHECK_THROWS_NAMING(matmul_reduce_scatter(alone, x, x, y, stream, {.policy = invariantly.policy}),
                        InvalidArgument, "policy.invariant", "row_linear_forward");
    CHECK_THROWS_NAMING(tiled_matmul({{x}}, {{x}}, {{y}}, stream, {.policy = invariantly.policy}),
                        InvalidArgument, "policy.invariant", "tiles");
    Mlp block(device(), {.in_features = 4});
    CHECK_THROWS_NAMING(Domino({{.mlp = &block}}).forward(x, y, stream, {.policy = invariantly.policy}),
                        InvalidArgument, "policy.invariant", "Domino");
}

}  // namespace
}  // namespace weft::test

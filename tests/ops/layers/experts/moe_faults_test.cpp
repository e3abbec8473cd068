// Faults that other implementations of a mixture of experts have had, each on the smallest input that shows
// it.

#include <algorithm>
#include <cmath>

#include <weft/copy.hpp>
#include <weft/fill.hpp>

#include "ops/layers/experts/moe_trial.hpp"
#include "support/catch.hpp"
#include "support/environment.hpp"

namespace weft::test {
namespace {

constexpr ForwardOptions on_all_tokens{.sequence_parallel = false, .policy = {.tune = false}};

/// A layer whose parameters are 0, but for those named.
ParallelMoe constant_moe(const MoeOptions& options,
                         std::initializer_list<std::pair<std::string_view, double>> values, Stream& stream) {
    ParallelMoe layer(world(), options);
    for (const Parameter& parameter : layer.parameters()) {
        fill(parameter.value, 0, stream);
    }
    for (const auto& [name, value] : values) {
        fill(layer.parameter(name).value, value, stream);
    }
    return layer;
}

Tensor tensor_of(const std::vector<float>& values, const Shape& shape, DType dtype, Stream& stream) {
    Tensor tensor(shape, dtype, stream);
    copy_from_host(host_view(values.data(), shape), tensor, stream);
    return tensor;
}

/// Collective. A forward on all tokens, and what it reports.
struct Routed {
    Routed(ParallelMoe& layer, const Matrix& x, Stream& stream, const TensorView& given_ids = {},
           const TensorView& given_weights = {}) {
        const Tensor on_x = upload(x, DType::f32, stream);
        const Tensor on_y(x.shape(), DType::f32, stream);
        const Tensor on_ids({x.height(), layer.options().routing.top_k}, DType::i64, stream);
        const Tensor on_weights(on_ids.shape(), DType::f32, stream);
        layer.forward(on_x, on_y, stream, on_all_tokens, {given_ids, given_weights, on_ids, on_weights});
        y = download(on_y, stream);
        ids = to_vector<int>(on_ids, stream);
        weights = download(on_weights, stream);
    }

    Matrix y;
    std::vector<int> ids;
    Matrix weights;
};

TEST_CASE("Ties go to the lowest index", "[moe][layers]") {
    Stream stream = device().make_stream();
    ParallelMoe plain = constant_moe(mixtral_like(), {}, stream);
    CHECK(Routed(plain, Matrix(1, 24, 1), stream).ids == std::vector{0, 1});
    ParallelMoe grouped = constant_moe(deepseek_like(), {}, stream);
    fill(grouped.parameter("router.choice_bias").value.rows({9, 12}), 1, stream);
    CHECK(Routed(grouped, Matrix(1, 19, 1), stream).ids == std::vector{9, 10, 11, 0});
}

TEST_CASE("A row of NaN logits gets distinct experts, and touches no other row", "[moe][layers]") {
    Stream stream = device().make_stream();
    MoeOptions eight = mixtral_like();
    eight.routing.experts = 8;
    for (const MoeOptions& options : {eight, deepseek_like()}) {
        ParallelMoe layer(world(), options);
        Matrix x = random_matrix(5, options.features, DType::f32, 1);
        const Routed good(layer, x, stream);
        for (const double poison : {std::nan(""), infinity}) {
            x(2, 0) = poison;
            const Routed bad(layer, x, stream);
            const std::int64_t top_k = options.routing.top_k;
            std::vector<int> ids(bad.ids.begin() + 2 * top_k, bad.ids.begin() + 3 * top_k);
            std::ranges::sort(ids);
            CHECK(std::ranges::adjacent_find(ids) == ids.end());
            CHECK((ids.front() >= 0 && ids.back() < options.routing.experts));
            CHECK(!std::isfinite(bad.y(2, 0)));
            CHECK(matches(bad.y.rows({0, 2}), good.y.rows({0, 2}), exact));
            CHECK(matches(bad.y.rows({3, 5}), good.y.rows({3, 5}), exact));
        }
    }
}

TEST_CASE("An id that would wrap into range names no expert", "[moe][layers]") {
    Stream stream = device().make_stream();
    ParallelMoe layer(world(), mixtral_like());
    const Tensor ids = tensor_of({0x1p32F, -0x1p32F}, {1, 2}, DType::i64, stream);
    const Tensor weights = tensor_of({std::nanf(""), 1}, {1, 2}, DType::f32, stream);
    const Routed routed(layer, Matrix(1, 24, 1), stream, ids, weights);
    CHECK(routed.ids == std::vector{-1, -1});
    CHECK(matches(routed.y, Matrix(1, 24), exact));
}

TEST_CASE("Dropped groups lose to negative keys, and the choice bias stays out of the weights",
          "[moe][layers]") {
    Stream stream = device().make_stream();
    const RoutingRule rule{
        .experts = 4, .top_k = 2, .scoring = Scoring::sigmoid, .groups = 2, .top_groups = 1};
    ParallelMoe layer =
        constant_moe({.features = 1, .hidden_features = 1, .routing = rule, .choice_bias = true},
                     {{"router.choice_bias", -1}}, stream);
    Matrix logits(4, 1);
    std::ranges::transform(std::array{0.6, 0.2, 0.5, 0.1}, logits.values().begin(),
                           [](double score) { return std::log(score / (1 - score)); });
    assign(layer.parameter("router.weight").value, logits, stream);
    const Routed routed(layer, Matrix(1, 1, 1), stream);
    CHECK(routed.ids == std::vector{0, 1});
    CHECK(routed.weights(0, 0) == Approx(0.75));
    CHECK(routed.weights(0, 1) == Approx(0.25));
}

TEST_CASE("The down bias, the shared expert and the scale each count once", "[moe][layers]") {
    Stream stream = device().make_stream();
    for (const ExpertSplit split : {ExpertSplit::experts, ExpertSplit::hidden}) {
        MoeOptions options{.features = 1,
                           .hidden_features = 4,
                           .routing = {.experts = 4, .top_k = 2},
                           .activation = Activation::relu,
                           .expert_bias = true,
                           .split = split};
        ParallelMoe biased = constant_moe(options, {{"down.bias", 1}}, stream);
        const Tensor ids = tensor_of({3, 0}, {1, 2}, DType::i32, stream);
        const Tensor weights = tensor_of({0.75F, 0.25F}, {1, 2}, DType::f32, stream);
        CHECK(Routed(biased, Matrix(1, 1, 1), stream, ids, weights).y(0, 0) == 1);

        options.routing.scale = 2.5;
        options.shared_hidden_features = 5;
        ParallelMoe shared = constant_moe(
            options, {{"down.bias", 1}, {"shared.up.weight", 1}, {"shared.down.weight", 2}}, stream);
        CHECK(Routed(shared, Matrix(1, 1, 1), stream).y(0, 0) == 12.5);
    }
}

TEST_CASE("An idle expert's gradients are 0, or untouched when accumulating", "[moe][layers]") {
    Stream stream = device().make_stream();
    const Tensor x = upload(random_matrix(5, 8, DType::f32, 1), DType::f32, stream);
    const Tensor y(x.shape(), DType::f32, stream);
    const Tensor ids = tensor_of({0, 2, 0, 2, 0}, {5, 1}, DType::i32, stream);
    ParallelMoe layer(world(), {.features = 8,
                                .hidden_features = 8,
                                .routing = {.experts = 3, .top_k = 1},
                                .expert_bias = true,
                                .split = ExpertSplit::hidden});
    for (const bool accumulate : {false, true}) {
        for (const Parameter& parameter : layer.parameters()) {
            fill(parameter.gradient, accumulate ? 7 : std::nan(""), stream);
        }
        layer.backward(layer.forward(x, y, stream, on_all_tokens, {.ids = ids}), x, {}, stream,
                       {.accumulate = accumulate});
        for (const Parameter& parameter : layer.parameters().first(6)) {
            const std::vector<float> idle = to_vector<float>(parameter.gradient.rows({1, 2}), stream);
            CHECK(idle == std::vector<float>(idle.size(), accumulate ? 7 : 0));
        }
    }
}

TEST_CASE("Unused rows of scratch memory reach no gradient", "[moe][layers]") {
    Stream stream = device().make_stream();
    MoeCase c{.layer = qwen2_like(), .tokens = 5, .given = Given::ids};  // Some slots are empty.
    c.layer.dtype = DType::bf16;
    MoeTrial trial(c, stream);
    std::vector<std::vector<std::vector<float>>> runs;
    for (int run = 0; run < 2; ++run) {
        // Leaves NaN in the blocks that the pool will hand out next.
        std::vector<Tensor> blocks;
        for (std::int64_t block = 0; block < 256; ++block) {
            fill(blocks.emplace_back(Shape{64 * (block % 16 + 1)}, DType::bf16, stream), std::nan(""),
                 stream);
        }
        blocks.clear();
        trial.step();
        trial.check();
        runs.push_back(trial.results());
    }
    CHECK(runs[0] == runs[1]);
}

TEST_CASE("A rank without tokens or assignments still takes part", "[moe][layers]") {
    Stream stream = device().make_stream();
    std::vector<std::int64_t> sizes(world().size());
    sizes[0] = 6;
    const Partition tokens = Partition::from_sizes(sizes);
    const std::int64_t own = tokens.size(world().rank());
    for (const Overlap overlap : {Overlap::off, Overlap::ring, Overlap::peer}) {
        run_moe_case(
            {.layer = qwen2_like(), .tokens = 6, .forward = {.overlap = overlap, .token_partition = tokens}});

        ParallelMoe layer(world(),
                          {.features = 8, .hidden_features = 8, .routing = {.experts = 8, .top_k = 1}});
        const Tensor x = upload(Matrix(own, 8, 1), DType::f32, stream);
        const Tensor y(x.shape(), DType::f32, stream);
        const Tensor ids = upload(Matrix(own, 1), DType::i32, stream);
        const TensorView gradient = layer.parameter("down.weight").gradient;
        fill(gradient, std::nan(""), stream);
        layer.backward(
            layer.forward(x, y, stream, {.overlap = overlap, .token_partition = tokens}, {.ids = ids}), x, y,
            stream);
        const std::vector<float> values = to_vector<float>(gradient, stream);
        CHECK((values == std::vector<float>(values.size())) == (world().rank() != 0));
    }
}

// The experts' results are 3.2e9 elements, and each rank needs 9 GB.
TEST_CASE("Rows of experts past 2^31 elements", "[.][moe-huge]") {
    constexpr std::int64_t tokens = 56000;
    Stream stream = device().make_stream();
    ParallelMoe layer(Group::alone(device()), {.features = 7168,
                                               .hidden_features = 1,
                                               .routing = {.experts = 9, .top_k = 8},
                                               .dtype = DType::bf16,
                                               .parameters = {.gradients = false}});
    const Tensor x({tokens, 7168}, DType::bf16, stream);
    const Tensor y(x.shape(), DType::bf16, stream);
    const Tensor alone({1, 7168}, DType::bf16, stream);
    fill_uniform(x, -1, 1, stream);
    const Range last{tokens - 1, tokens};
    // The logits' last bits depend on the size of the batch, so the lone token replays its routing.
    const Tensor ids({tokens, 8}, DType::i32, stream);
    const Tensor weights(ids.shape(), DType::f32, stream);
    layer.forward(x, y, stream, {.inference = true}, {.chosen_ids = ids, .chosen_weights = weights});
    layer.forward(x.rows(last), alone, stream, {.inference = true},
                  {.ids = ids.rows(last), .weights = weights.rows(last)});
    CHECK(to_vector<float>(alone, stream) != std::vector<float>(7168));
    CHECK(matches(y.rows(last), download(alone, stream), exact, stream));
}

}  // namespace
}  // namespace weft::test

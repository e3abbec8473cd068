#include <weft/copy.hpp>
#include <weft/fill.hpp>
#include <weft/norm.hpp>

#include "comm/checked_world.hpp"
#include "ops/layers/experts/moe_trial.hpp"
#include "reference/norm_reference.hpp"
#include "support/catch.hpp"
#include "support/ledger.hpp"

namespace weft::test {
namespace {

/// Runs a case with both splits, with and without sequence parallelism. The strategies take turns.
void run_in_all_shardings(MoeCase c) {
    static std::size_t turn = 0;
    constexpr std::array overlaps{Overlap::ring, Overlap::off, Overlap::peer, Overlap::automatic,
                                  Overlap::peer};
    for (const ExpertSplit split : {ExpertSplit::experts, ExpertSplit::hidden}) {
        for (const bool sequence_parallel : {true, false}) {
            c.layer.split = split;
            c.forward.sequence_parallel = sequence_parallel;
            c.forward.overlap =
                chosen_cases() == Cases::peer ? Overlap::peer : overlaps[turn++ % overlaps.size()];
            run_moe_case(c);
        }
    }
}

TEST_CASE("Each family's mixture of experts matches the reference", "[moe][layers]") {
    for (const MoeOptions& layer : {mixtral_like(), qwen2_like(), deepseek_like(), gpt_oss_like()}) {
        run_in_all_shardings({.layer = layer});
        run_in_all_shardings(
            {.layer = layer, .forward = {.recompute = 2}, .residual = true, .accumulate = true});
    }
}

TEST_CASE("A mixture of experts works in 16 bits, over several tiles", "[moe][layers]") {
    MoeCase c{.layer = qwen2_like(), .tokens = 300};
    c.layer.features = 136;
    c.layer.hidden_features = 160;
    c.layer.routing.top_k = 2;
    c.layer.expert_bias = true;
    c.layer.dtype = DType::bf16;
    run_in_all_shardings(c);

    c = {.layer = deepseek_like(), .forward = {.partial_sums = PartialSums::f32}, .residual = true};
    c.layer.dtype = DType::f16;
    c.layer.parameters = {.layout = WeightLayout::in_out, .dtype = DType::f32};
    c.layout = {.column_major = true, .padding = 3};
    run_in_all_shardings(c);
}

TEST_CASE("Routing works with more experts, groups and slots than a warp has lanes",
          "[moe][routing][layers]") {
    const std::array<RoutingRule, 8> rules{{
        {.experts = 70, .top_k = 35, .normalize = false},
        {.experts = 120, .top_k = 9, .scoring = Scoring::sigmoid, .groups = 3, .top_groups = 2},
        {.experts = 80, .top_k = 5, .scoring = Scoring::sigmoid, .groups = 40, .top_groups = 35},
        {.experts = 33, .top_k = 1, .normalize = false},
        {.experts = 256, .top_k = 8, .scoring = Scoring::sigmoid, .groups = 8, .top_groups = 4},
        {.experts = 512, .top_k = 10},
        {.experts = 513, .top_k = 3},  // Past what a warp holds in registers.
        {.experts = 576, .top_k = 3, .groups = 64, .top_groups = 2},
    }};
    constexpr std::array dtypes{DType::f32, DType::bf16, DType::f16, DType::f16};
    for (std::size_t index = 0; index < rules.size(); ++index) {
        for (const bool sequence_parallel : {true, false}) {
            run_moe_case({.layer = {.features = index == 0 ? 264 : 24,
                                    .hidden_features = 8,
                                    .routing = rules[index],
                                    .dtype = dtypes[index % 4],
                                    .expert_bias = index == 0,
                                    .choice_bias = index == 1,
                                    .shared_hidden_features = index == 1 ? 8 : 0,
                                    .shared_router = index == 1},
                          .tokens = sequence_parallel ? 67 : 19,
                          .forward = {.sequence_parallel = sequence_parallel},
                          .residual = true});
        }
    }
}

TEST_CASE("Routing works with enough tokens for the router to be a GEMM", "[moe][routing][layers]") {
    MoeCase c{.layer = gpt_oss_like(), .tokens = std::int64_t{230} * world().size()};
    c.layer.routing = {.experts = 72, .top_k = 2};
    c.layer.clamp.reset();
    c.layer.dtype = DType::bf16;
    for (const bool f32_router : {false, true}) {
        for (const bool sequence_parallel : {true, false}) {
            c.layer.f32_router = f32_router;
            c.forward.sequence_parallel = sequence_parallel;
            run_moe_case(c);
        }
    }
}

TEST_CASE("Ranks that hold the same tokens route them alike, whatever their strides",
          "[moe][routing][layers]") {
    constexpr std::int64_t tokens = 8200;  // Enough for the shared expert's router to be a GEMM too.
    Stream stream = device().make_stream();
    MoeOptions options = qwen2_like();
    options.features = 136;
    options.dtype = DType::bf16;
    options.router_bias = true;
    ParallelMoe layer(world(), options);
    const Matrix x = random_matrix(tokens, options.features, options.dtype, 1);
    const GuardedTensor y(x.shape(), options.dtype, stream);
    const auto weights_in = [&](const Layout& layout) {
        const Tensor weights({tokens, options.routing.top_k}, DType::f32, stream);
        layer.forward(GuardedTensor(x, options.dtype, stream, layout), y, stream,
                      {.sequence_parallel = false, .inference = true}, {.chosen_weights = weights});
        return download(weights, stream);
    };
    const Matrix usual = weights_in({});
    if (world().size() > 1) {
        CHECK(matches(weights_in({.column_major = true, .offset = 1}), usual, exact));
    }
    const ParallelMoe whole(Group::alone(device()), options);
    const Range last{tokens - 9, tokens};
    const MoeResults expected =
        moe_reference(options, parameters_of(whole, stream), {x.rows(last), x.rows(last)});
    CHECK(matches(y.rows(last), expected.y, tolerance(options.dtype, 5 + world().size()), stream));
}

TEST_CASE("The choice of experts has the same bits alone as in one launch with the sort",
          "[moe][routing][layers]") {
    Stream stream = device().make_stream();
    for (MoeOptions options : {mixtral_like(), deepseek_like()}) {
        options.routing.experts = 72;
        ParallelMoe layer(Group::alone(device()), options);
        const Tensor x = upload(random_matrix(100, options.features, DType::f32, 1), DType::f32, stream);
        const auto weights_of = [&](Range tokens) {
            const Tensor y({tokens.size(), options.features}, DType::f32, stream);
            const Tensor weights({tokens.size(), options.routing.top_k}, DType::f32, stream);
            layer.forward(x.rows(tokens), y, stream, {.inference = true}, {.chosen_weights = weights});
            return download(weights, stream);
        };
        CHECK(matches(weights_of({50, 65}), weights_of({0, 100}).rows({50, 65}), exact));
    }
}

TEST_CASE("The caller may give the ids, or the weights too", "[moe][layers]") {
    for (const Given given : {Given::ids, Given::ids_and_weights}) {
        run_in_all_shardings({.layer = qwen2_like(), .given = given});
        run_in_all_shardings({.layer = gpt_oss_like(), .given = given});
    }
    MoeCase c{.given = Given::ids_and_weights};
    c.layer.router = false;
    c.layer.activation = Activation::gelu;
    run_in_all_shardings(c);
}

TEST_CASE("With many rows for each expert, tokens are copied to their rows first", "[moe][layers]") {
    MoeCase c{.layer = qwen2_like()};
    c.layer.features = 24;
    c.layer.hidden_features = 32;
    c.layer.expert_bias = true;
    c.layer.dtype = DType::bf16;
    c.tokens = 200 * c.layer.routing.experts / c.layer.routing.top_k;
    run_in_all_shardings(c);
    c.forward = {.recompute = 2, .partial_sums = PartialSums::f32};
    run_moe_case(c);
    c.wants_dx = false;
    run_moe_case(c);
}

TEST_CASE("A mixture of experts takes any tokens, and skips unwanted work", "[moe][layers]") {
    for (const std::int64_t tokens : {0, 1}) {
        run_in_all_shardings({.layer = qwen2_like(), .tokens = tokens});
    }
    run_in_all_shardings({.forward = {.inference = true}});
    run_in_all_shardings({.layer = deepseek_like(), .wants_dx = false});
    MoeCase frozen;
    frozen.layer.parameters.gradients = false;
    run_in_all_shardings(frozen);
}

TEST_CASE("Quantised experts give what their dequantised weights would", "[moe][layers]") {
    for (const char* name : {"fp8-tensor", "fp8-channel", "fp8-block", "int4", "mxfp4"}) {
        CAPTURE(name);
        MoeCase c{.layer = qwen2_like(), .tokens = 9, .forward = {.weight_only = true}};
        c.layer.features = 160;
        c.layer.hidden_features = 288;
        c.layer.shared_hidden_features = 64;
        c.layer.expert_bias = true;
        c.layer.dtype = name[0] == 'f' ? DType::bf16 : DType::f32;
        c.layer.parameters = {.gradients = false, .formats = {weight_format(name)}};
        for (const ExpertSplit split : {ExpertSplit::experts, ExpertSplit::hidden}) {
            c.layer.split = split;
            run_moe_case(c);
        }
    }
}

TEST_CASE("The ring and peer memory give a mixture of experts the same bits, every time", "[moe][layers]") {
    Stream stream = device().make_stream();
    std::vector<std::vector<float>> first;
    for (const Overlap overlap : {Overlap::ring, Overlap::peer, Overlap::ring}) {
        MoeCase c{.layer = deepseek_like(), .tokens = 100, .forward = {.overlap = overlap}};
        c.layer.dtype = DType::bf16;
        MoeTrial trial(c, stream);
        trial.step();
        if (first.empty()) {
            first = trial.results();
        } else {
            CHECK(trial.results() == first);
        }
    }
}

TEST_CASE("A mixture of experts runs in place, with several leading axes and a fused norm", "[moe][layers]") {
    Stream stream = device().make_stream();
    MoeOptions options = qwen2_like();
    ParallelMoe layer(world(), options);
    const ParallelMoe whole(Group::alone(device()), options);
    const Matrix x = random_matrix(12, options.features, DType::f32, 1);
    const Matrix dy = random_matrix(12, options.features, DType::f32, 2);
    const MoeResults expected = moe_reference(options, parameters_of(whole, stream), {x, dy});
    const Matrix weight = random_matrix(1, options.features, DType::f32, 3);
    const Tensor on_weight = upload_vector(weight, DType::f32, stream);
    const Tolerance allowed = tolerance(DType::f32, 8);
    for (const bool sequence_parallel : {true, false}) {
        const Range own = sequence_parallel ? Partition::balanced(12, world().size(), 2).range(world().rank())
                                            : Range{0, 12};
        const Shape shape{own.size() / 2, 2, options.features};
        const GuardedTensor state(shape, DType::f32, stream);
        const GuardedTensor other(shape, DType::f32, stream);
        assign(state, x.rows(own), stream);
        const ForwardOptions usual{.total_tokens = 12, .sequence_parallel = sequence_parallel};
        Saved saved = layer.forward(state, other, stream, usual);
        assign(other, dy.rows(own), stream);
        layer.backward(std::move(saved), other, other, stream);
        CHECK(matches(other, expected.dx.rows(own), allowed, stream));

        ForwardOptions fused = usual;
        fused.inference = true;
        fused.residual = state;
        fused.norm = FusedNorm{.tensors = {.weight = on_weight}, .normed = other};
        layer.forward(state, state, stream, fused);
        CHECK(matches(state, (expected.y + x).rows(own), allowed, stream));
        CHECK(matches(other, NormReference(expected.y + x, weight, false, 1e-5).normed().rows(own), allowed,
                      stream));
    }
}

TEST_CASE("A mixture of experts saves no more than its stated bound", "[moe][layers]") {
    const Device own = another_handle(device());
    const Ledger ledger(own);
    Stream stream = own.make_stream();
    constexpr std::int64_t tokens = 512;
    const MoeOptions options{
        .features = 64, .hidden_features = 32, .routing = {.experts = 8, .top_k = 2}, .dtype = DType::bf16};
    ParallelMoe layer(Group::alone(own), options);
    const Tensor x({tokens, 64}, DType::bf16, stream);
    const Tensor y(x.shape(), DType::bf16, stream);
    fill(x, 0, stream);  // All tokens choose the same two experts.
    const std::int64_t rows = tokens * 2;
    const std::int64_t routing = 4 * (3 * rows + 2 * rows + tokens * 8);
    for (const int recompute : {0, 2}) {
        const std::int64_t before = ledger.bytes_out();
        const Saved saved = layer.forward(x, y, stream, {.recompute = recompute});
        const std::int64_t bound = routing + (recompute == 0 ? rows * 2 * 32 * 2 : 0);
        CHECK(ledger.bytes_out() - before >= bound);
        CHECK(ledger.bytes_out() - before <= bound + 1024);  // A few numbers for each expert.
    }
}

TEST_CASE("A mixture of experts names what is wrong with its options", "[moe][layers]") {
    const auto refuses = [](const auto& change, std::string_view word) {
        MoeOptions options = deepseek_like();
        change(options);
        CHECK_THROWS_NAMING(ParallelMoe(world(), options), InvalidArgument, "ParallelMoe", word);
    };
    refuses([](MoeOptions& o) { o.routing.experts = 0; }, "routing.experts");
    refuses([](MoeOptions& o) { o.routing.top_k = 13; }, "routing.top_k");
    refuses([](MoeOptions& o) { o.routing.top_k = 7; }, "only 6 experts");
    refuses([](MoeOptions& o) { o.routing.groups = 5; }, "routing.groups");
    refuses([](MoeOptions& o) { o.routing.groups = 12; }, "two best");
    refuses([](MoeOptions& o) { o.hidden_features = 0; }, "hidden_features");
    refuses([](MoeOptions& o) { o.router = false; }, "no router");
    refuses([](MoeOptions& o) { o.clamp = SwigluClamp{.limit = 0}; }, "limit");
    refuses([](MoeOptions& o) { o.parameters.formats = {weight_format("fp8-tensor")}; }, "gradients");
}

TEST_CASE("A mixture of experts refuses bad arguments, and stays usable", "[moe][layers]") {
    Stream stream = device().make_stream();
    ParallelMoe layer(world(), mixtral_like());
    const Tensor x = upload(Matrix(3, 24, 1), DType::f32, stream);
    const Tensor y(x.shape(), DType::f32, stream);
    const Tensor ids = upload(Matrix(3, 2), DType::i32, stream);
    const Tensor weights = upload(Matrix(3, 2), DType::f32, stream);
    const Tensor loss({1}, DType::f32, stream);
    const auto forward = [&](const Routing& routing, bool skip_bias_add = false) {
        return layer.forward(x, y, stream, {.sequence_parallel = false, .skip_bias_add = skip_bias_add},
                             routing);
    };
    CHECK_THROWS_NAMING(forward({.weights = weights}), InvalidArgument, "not the ids");
    CHECK_THROWS_NAMING(forward({.ids = weights}), InvalidArgument, "routing.ids", "i32 or i64");
    CHECK_THROWS_NAMING(forward({.ids = ids.columns({0, 1})}), InvalidArgument, "routing.ids", "[3, 2]");
    CHECK_THROWS_NAMING(forward({.ids = ids, .chosen_ids = ids}), InvalidArgument, "overlap");
    CHECK_THROWS_NAMING(forward({.ids = ids, .weights = weights, .auxiliary_loss = loss}), InvalidArgument,
                        "auxiliary_loss");
    CHECK_THROWS_NAMING(forward({}, true), InvalidArgument, "skip_bias_add");

    const auto linear = [&](const char* name) { return LinearTensors{layer.parameter(name).value}; };
    MoeTensors tensors{.routing = layer.options().routing,
                       .experts = {linear("up.weight"), linear("gate.weight"), linear("down.weight")}};
    const auto call = [&] {
        return moe_forward(world(), x, tensors, y, stream, {.sequence_parallel = false});
    };
    CHECK_THROWS_NAMING(call(), InvalidArgument, "no router");
    tensors.router = linear("router.weight");
    Saved saved = call();
    tensors.routing.normalize = false;
    CHECK_THROWS_NAMING(moe_backward(std::move(saved), tensors, y, y, stream), InvalidArgument, "forward's");
    tensors.routing.normalize = true;
    moe_backward(std::move(saved), tensors, y, y,
                 stream);  // NOLINT(bugprone-use-after-move): it was refused.
    tensors.routing.experts = 50;
    CHECK_THROWS_NAMING(call(), InvalidArgument, "up.weight", "this rank's experts");
    stream.synchronize();
}

TEST_CASE("The checking mode finds ranks whose mixtures of experts differ", "[moe][checking]") {
    const CheckedWorld checked;
    for (const MoeOptions& layer : {qwen2_like(), gpt_oss_like()}) {
        run_in_all_shardings({.layer = layer, .given = Given::ids});
    }
    Stream stream = device().make_stream();
    const Tensor x = upload(Matrix(3, 24, 1), DType::f32, stream);
    const Tensor y(x.shape(), DType::f32, stream);
    const ForwardOptions replicated{.sequence_parallel = false};
    MoeOptions options = mixtral_like();
    options.routing.top_k = either(2, 1);
    CHECK_THROWS_NAMING(ParallelMoe(world(), options).forward(x, y, stream, replicated), InvalidArgument,
                        "the top 1 of 5");

    ParallelMoe layer(world(), mixtral_like());
    const Tensor ids = upload(Matrix(3, 2, either(0, 1)), DType::i32, stream);
    CHECK_THROWS_NAMING(layer.forward(x, y, stream, replicated, {.ids = ids}), InvalidArgument,
                        "routing.ids");
    fill(layer.parameter("router.weight").value, either(0, 1), stream);
    CHECK_THROWS_NAMING(layer.forward(x, y, stream, replicated), InvalidArgument, "router.weight");
}

}  // namespace
}  // namespace weft::test

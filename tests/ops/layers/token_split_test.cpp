// Which rank holds which rows: any split that is stated, and the errors for one that is not.

#include <chrono>

#include <weft/fill.hpp>
#include <weft/linear.hpp>
#include <weft/mlp.hpp>
#include <weft/norm.hpp>
#include <weft/vocabulary.hpp>

#include "comm/fixtures.hpp"
#include "group_state.hpp"
#include "ops/layers/layer_case.hpp"
#include "ops/periodic.hpp"

namespace weft::test {
namespace {

TEST_CASE("layers take any split of the tokens", "[layers][tokens]") {
    Sweep({.skewed = true})
        .vary(&LayerCase::type, {LayerType::column, LayerType::row, LayerType::mlp})
        .vary(&LayerCase::batch, {0, 2})
        .all_strategies()
        .run();
}

TEST_CASE("embeddings, norms and pipelines take any split of the tokens", "[layers][tokens]") {
    Stream stream = device().make_stream();
    const Values all{1, 2, 3, 4, 5, 6, 7};
    const Partition partition = skewed_partition(7, world().size());
    const Range own = partition.range(world().rank());
    const Tensor ids = tensor_of(all, DType::i32, stream);
    const Tensor one = tensor_of({1}, DType::f32, stream);
    const Tensor whole({7, 1}, DType::f32, stream);
    const Tensor part({own.size(), 1}, DType::f32, stream);
    const Tensor normed({own.size(), 1}, DType::f32, stream);
    ParallelEmbedding table(world(), {.vocabulary_size = 8, .features = 1});
    const Range held = table.vocabulary().range(world().rank());
    write(table.parameter("weight").value, rows_of({0, 1, 2, 3, 4, 5, 6, 7}, held, 1), stream);
    Norm norm(world(), {.features = 1, .epsilon = 0});
    const auto own_times = [&](double factor) {
        Values values = rows_of(all, own, 1);
        std::ranges::for_each(values, [&](double& value) { value *= factor; });
        return values;
    };

    for (const Overlap overlap : strategies()) {
        Saved saved = table.forward(ids, part, stream, {.overlap = overlap, .token_partition = partition});
        CHECK(read(part, stream) == own_times(1));
        table.backward(std::move(saved), part, stream);
        CHECK(read(table.parameter("weight").gradient, stream) ==
              read(table.parameter("weight").value, stream));

        const PipelineOptions options{.overlap = overlap, .token_partition = partition};
        all_gather_matmul(world(), part, one.reshaped({1, 1}), whole, stream, options);
        CHECK(read(whole, stream) == all);
        compute_and_reduce_scatter(
            world(), [](const PipelineStep& step) { fill(step.views[0], 2, step.stream); }, {part}, stream,
            options);
        CHECK(read(part, stream) == Values(own.size(), 2.0 * world().size()));

        saved = norm.reduce_and_forward(whole, normed, stream,
                                        {.overlap = overlap, .sum = part, .token_partition = partition});
        CHECK(read(part, stream) == own_times(world().size()));
        norm.backward(std::move(saved), normed, {}, stream);
        CHECK(read(norm.parameter("weight").gradient, stream).front() == Approx(7));
    }
}

TEST_CASE("a norm of each rank's own heads sums its gradient over the ranks", "[norm][tokens]") {
    Stream stream = device().make_stream();
    Norm norm(world(), {.features = 2, .epsilon = 0});
    const std::int64_t heads = world().rank() + 1;
    const Tensor x({3, heads, 2}, DType::f32, stream);
    const Tensor normed(x.shape(), DType::f32, stream);
    fill(x, 1, stream);
    norm.backward(norm.forward(x, normed, stream, {.sequence_parallel = false, .sharded_rows = true}), x, {},
                  stream);
    const int all_heads = world().size() * (world().size() + 1) / 2;
    for (const double gradient : read(norm.parameter("weight").gradient, stream)) {
        CHECK(gradient == Approx(3 * all_heads));
    }
    CHECK_THROWS_NAMING(norm.reduce_and_forward(x, normed, stream, {.sharded_rows = true}), InvalidArgument,
                        "sharded_rows");
}

TEST_CASE("a wrong number of tokens is explained by the options", "[layers][tokens]") {
    const int ranks = world().size();
    WEFT_SKIP_UNLESS(ranks > 1, "needs two ranks");
    Stream stream = device().make_stream();
    const Tensor weight({2, 2}, DType::f32, stream);
    const Tensor x({ranks, 2}, DType::f32, stream);
    const Tensor y({ranks, 2}, DType::f32, stream);
    const auto row = [&](const TensorView& output, const ForwardOptions& options) {
        row_linear_forward(world(), x, {.weight = weight}, output, stream, options);
    };
    const auto mlp = [&](const ForwardOptions& options) {
        mlp_forward(world(), x, {.up = {.weight = weight}, .down = {.weight = weight}}, y, stream, options);
    };

    CHECK_THROWS_NAMING(row(y, {}), InvalidArgument, "y has shape", "sequence_parallel", "token_partition");
    CHECK_THROWS_NAMING(mlp({.total_tokens = ranks}), InvalidArgument, "all ranks' in any total_tokens");
    CHECK_THROWS_NAMING(row(y.rows({0, 1}), {.sequence_parallel = false}), InvalidArgument,
                        "without sequence_parallel");
    CHECK_THROWS_NAMING(column_linear_forward(world(), x, {{.weight = weight}}, {y}, stream), InvalidArgument,
                        "x has shape", "sequence_parallel");
    CHECK_THROWS_NAMING(mlp({.total_tokens = ranks}), InvalidArgument, "sequence_parallel");
    CHECK_THROWS_NAMING(mlp({.total_tokens = ranks * ranks, .sequence_parallel = false}), InvalidArgument,
                        "total_tokens", "without sequence_parallel");
    CHECK_THROWS_NAMING(mlp({.token_partition = Partition::balanced(4, ranks + 1)}), InvalidArgument,
                        "token_partition has", "parts");
    CHECK_THROWS_NAMING(row(y, {.token_partition = Partition::balanced(99, ranks)}), InvalidArgument,
                        "token_partition", "99");
    CHECK_THROWS_NAMING(mlp({.total_tokens = 1, .token_partition = Partition::balanced(99, ranks)}),
                        InvalidArgument, "total_tokens is 1", "99");
}

/// The failure of an MLP forward in a Context of its own, without the checking mode. It follows a good one.
std::string failure_of(std::int64_t tokens, const ForwardOptions& options) {
    constexpr std::int64_t width = 512;
    const Context job = spare_context(DeviceKind::cpu);
    job.world().state().roster()->job->set_checks_calls(false);
    Stream stream = job.device().make_stream();
    ParallelMlp mlp(job.world(), {.in_features = width, .hidden_features = 8});
    const Tensor x({std::int64_t{1024}, width}, DType::f32, stream);
    const Tensor y(x.shape(), DType::f32, stream);
    fill(x, 1, stream);
    mlp.forward(x, y, stream, {.overlap = options.overlap});
    stream.synchronize();
    barrier();
    set_timeout(job, std::chrono::seconds(1));
    std::string message = "nothing was thrown";
    try {
        mlp.forward(x.rows({0, tokens}), y.rows({0, tokens}), stream, options);
        stream.synchronize();
    } catch (const Error& error) {
        message = error.what();
    }
    barrier();
    return message;
}

TEST_CASE("a missing total_tokens or a wrong sequence_parallel is named under every strategy",
          "[layers][tokens]") {
    WEFT_SKIP_UNLESS(world().size() > 1, "needs two ranks");
    const std::int64_t total = 1025 % world().size() == 0 ? 1026 : 1025;
    const std::int64_t own = share_of(total, world().rank(), world().size()).size();
    for (const Overlap overlap : {Overlap::automatic, Overlap::off, Overlap::ring, Overlap::peer}) {
        INFO("overlap " << static_cast<int>(overlap));
        CHECK(missing_words(failure_of(world().rank() == 0 ? 1 : 0, {.overlap = overlap}),
                            {"total_tokens"}) == "");
        CHECK(missing_words(failure_of(8, {.sequence_parallel = world().rank() == 0, .overlap = overlap}),
                            {"sequence_parallel"}) == "");
        CHECK(missing_words(failure_of(own, {.overlap = overlap}), {"total_tokens"}) == "");
        CHECK(missing_words(failure_of(own, {.sequence_parallel = false, .overlap = overlap}),
                            {"sequence_parallel"}) == "");
    }
}

}  // namespace
}  // namespace weft::test

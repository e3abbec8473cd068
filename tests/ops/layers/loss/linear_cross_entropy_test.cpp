// The output layer and its loss in one call, against fp64 on the whole vocabulary.

#include <cmath>

#include <weft/copy.hpp>
#include <weft/fill.hpp>
#include <weft/linear_cross_entropy.hpp>

#include "ops/uneven_rows.hpp"
#include "reference/compare.hpp"
#include "reference/vocabulary_reference.hpp"
#include "support/catch.hpp"
#include "support/unsteady_stream.hpp"

namespace weft::test {
namespace {

/// Whole inputs, and what the loss makes of them. Every fifth target is ignored.
struct WholeLoss {
    /// Logits and their gradient are rounded where the library stores them.
    WholeLoss(Matrix head, const Matrix& head_bias, std::int64_t tokens, DType dtype, DType logit_type,
              double smoothing = 0)
        : x(random_integers(tokens, head.width(), -2, 2, 1)),
          weight(std::move(head)),
          targets(random_integers(1, tokens, 0, static_cast<int>(weight.height()) - 1, 2)),
          d_losses(random_matrix(1, tokens, DType::f32, 3)) {
        for (std::int64_t token = 4; token < tokens; token += 5) {
            targets(0, token) = -100;
        }
        const ExpectedLoss expected(rounded(matmul(x, weight.transposed()) + head_bias, logit_type), targets,
                                    d_losses, smoothing);
        const Matrix d_logits = rounded(expected.d_logits, dtype);
        losses = expected.losses;
        dx = matmul(d_logits, weight);
        d_weight = matmul(d_logits.transposed(), x);
        d_bias = column_sums(d_logits);
    }

    Matrix x;
    Matrix weight;
    Matrix targets;
    Matrix d_losses;
    Matrix losses;
    Matrix dx;
    Matrix d_weight;
    Matrix d_bias;
};

/// Values that every compute type holds, and whose products with x have exact sums in fp32. So the library
/// rounds each logit as the reference does.
Matrix coarse_matrix(std::int64_t height, std::int64_t width, std::uint64_t seed) {
    return scaled(random_integers(height, width, -127, 127, seed), 1.0 / 512);
}

/// A call's tensors other than the head's, on this rank.
struct LossOperands {
    LossOperands(const WholeLoss& whole, DType dtype, Range own_tokens, Stream& stream)
        : x(whole.x.rows(own_tokens), dtype, stream, {.padding = 8}),
          targets(upload_vector(whole.targets, DType::i64, stream)),
          d_losses(upload_vector(whole.d_losses, DType::f32, stream)),
          losses(targets.shape(), DType::f32, stream, {.step = 2}),
          dx(x.shape(), dtype, stream) {}

    GuardedTensor x;
    Tensor targets;
    Tensor d_losses;
    GuardedTensor losses;
    GuardedTensor dx;
};

Range own_share(std::int64_t total) {
    return Partition::balanced(total, world().size()).range(world().rank());
}

/// A budget that gives chunks of this many tokens.
std::int64_t budget_for(std::int64_t tokens, const Partition& vocabulary, std::int64_t bytes_per_logit) {
    return tokens * ((vocabulary.largest_size() + 7) / 8 * 8) * bytes_per_logit;
}

/// dx is a sum of each rank's rounded partial sum.
Tolerance dx_tolerance(DType dtype) {
    return tolerance(dtype, 1 + world().size());
}

TEST_CASE("The fused loss matches fp64 in chunks of any size", "[loss]") {
    struct LossCase {
        std::int64_t size;
        std::int64_t tokens;
        std::int64_t chunk;
        DType dtype;
        DType stored;
        LinearCrossEntropyOptions options;
        Layout layout;
    };
    const std::vector<LossCase> cases{
        {101, 23, 100, DType::f32, DType::f32, {}, {}},
        {101, 23, 1, DType::f32, DType::f32, {.loss = {.label_smoothing = 0.1F}}, {.padding = 3}},
        {96, 300, 128, DType::bf16, DType::f32, {.overlap = Overlap::peer}, {}},
        {96, 50, 7, DType::bf16, DType::bf16, {.overlap = Overlap::ring}, {.column_major = true}},
        {53, 50, 16, DType::f16, DType::f16, {.sequence_parallel = false, .overlap = Overlap::peer}, {}},
        {53, 50, 16, DType::bf16, DType::bf16, {.f32_logits = true, .partial_sums = PartialSums::f32}, {}},
        {203, 47, 5, DType::f16, DType::f16, {.f32_logits = true}, {}},
        {203, 300, 128, DType::bf16, DType::bf16, {.policy = {.path = GemmPath::hopper}}, {}},
        {200,
         300,
         128,
         DType::f16,
         DType::f16,
         {.policy = {.path = GemmPath::hopper}},
         {.column_major = true}},
        {53, 9, 4, DType::f32, DType::f32, {.token_partition = uneven_rows(9), .overlap = Overlap::off}, {}},
        {2, 3, 2, DType::f32, DType::f32, {.sequence_parallel = false}, {}},
        {5, 0, 2, DType::bf16, DType::bf16, {}, {}}};
    constexpr std::int64_t features = 24;
    Stream stream = make_unsteady_stream(device(), 1);
    for (LossCase at : cases) {
        CAPTURE(at.size, at.tokens, at.chunk, to_string(at.dtype), to_string(at.stored));
        const Partition vocabulary = uneven_rows(at.size);
        const Range ids = vocabulary.range(world().rank());
        const Range tokens = at.options.token_partition     ? own_uneven_rows(at.tokens)
                             : at.options.sequence_parallel ? own_share(at.tokens)
                                                            : Range{0, at.tokens};
        const Matrix whole_bias = coarse_matrix(1, at.size, 5);
        const WholeLoss whole(coarse_matrix(at.size, features, 4), whole_bias, at.tokens, at.dtype,
                              at.options.f32_logits ? DType::f32 : at.dtype, at.options.loss.label_smoothing);
        const LossOperands own(whole, at.dtype, tokens, stream);
        const GuardedTensor weight(whole.weight.rows(ids), at.stored, stream, at.layout);
        const Tensor bias = upload_vector(whole_bias.columns(ids), at.stored, stream);
        const GuardedTensor d_weight(weight.shape(), at.stored, stream, at.layout);
        const GuardedTensor d_bias(bias.shape(), DType::f32, stream);
        at.options.max_logit_bytes =
            budget_for(at.chunk, vocabulary, at.options.f32_logits ? 4 : size_of(at.dtype));
        const auto run = [&] {
            linear_cross_entropy(world(), vocabulary, {weight, bias, d_weight, d_bias}, own.x, own.targets,
                                 own.d_losses, own.losses, own.dx, stream, at.options);
        };

        run();
        // A gradient of a logit may round the other way than the reference's.
        const Tolerance allowed = tolerance(at.dtype, 2);
        CHECK(matches(own.losses, whole.losses, tolerance(DType::f32), stream));
        CHECK(matches(own.dx, whole.dx.rows(tokens), dx_tolerance(at.dtype), stream));
        CHECK(matches(d_weight, whole.d_weight.rows(ids), allowed, stream));
        CHECK(matches(d_bias, whole.d_bias.columns(ids), allowed, stream));

        const Matrix first = download(d_weight, stream);
        at.options.accumulate = true;
        run();
        CHECK(matches(own.dx, whole.dx.rows(tokens), dx_tolerance(at.dtype), stream));
        CHECK(matches(d_weight, first + whole.d_weight.rows(ids), allowed, stream));
        CHECK(matches(d_bias, scaled(whole.d_bias.columns(ids), 2), allowed, stream));
    }
}

TEST_CASE("The fused loss rounds a 16-bit gradient once, however many chunks there are", "[loss]") {
    // Two ids of equal probability. Each token adds -1/2 and 1/2, where a sum in bf16 would stall at 128.
    constexpr std::int64_t tokens = 320;
    Stream stream = device().make_stream();
    const Tensor x = upload(Matrix(tokens, 1, 1), DType::bf16, stream);
    const Tensor targets = upload_vector(Matrix(1, tokens), DType::i32, stream);
    const Tensor one = upload_vector(Matrix(1, 1, 1), DType::f32, stream);
    const Tensor losses({tokens}, DType::f32, stream);
    ColumnParallelLinear head(Group::alone(device()), {.in_features = 1,
                                                       .out_features = {2},
                                                       .dtype = DType::bf16,
                                                       .bias = true,
                                                       .parameters = {.initializer = Initializer::none}});
    for (const Parameter& parameter : head.parameters()) {
        fill(parameter.value, 0, stream);
    }
    linear_cross_entropy(head, x, targets, one, losses, {}, stream, {.max_logit_bytes = 1});
    for (const Parameter& parameter : head.parameters()) {
        CHECK(to_vector<float>(parameter.gradient, stream) == std::vector<float>{-160, 160});
    }
}

TEST_CASE("The fused loss keeps its logits within the budget", "[loss]") {
    constexpr std::int64_t tokens = 1000;
    constexpr std::int64_t size = 2047;
    constexpr std::int64_t budget = 1 << 20;
    const bool f32_logits = GENERATE(false, true);
    const Device spare = on_gpu() ? Device::cuda(device().location().index) : Device::cpu();
    Stream stream = spare.make_stream();
    ColumnParallelLinear head(Group::alone(spare), {.in_features = 8,
                                                    .out_features = {size},
                                                    .dtype = DType::bf16,
                                                    .parameters = {.gradient_dtype = DType::f32}});
    const Tensor x = upload(random_matrix(tokens, 8, DType::bf16, 1), DType::bf16, stream);
    const Tensor targets = upload_vector(Matrix(1, tokens), DType::i32, stream);
    const Tensor one = upload_vector(Matrix(1, 1, 1), DType::f32, stream);
    const Tensor losses({tokens}, DType::f32, stream);
    const auto peak_with = [&](std::int64_t max_logit_bytes) {
        const LinearCrossEntropyOptions options{.max_logit_bytes = max_logit_bytes, .f32_logits = f32_logits};
        linear_cross_entropy(head, x, targets, one, losses, {}, stream, options);  // May tune.
        spare.reset_peak_memory();
        linear_cross_entropy(head, x, targets, one, losses, {}, stream, options);
        return spare.memory_usage().peak - spare.memory_usage().in_use;
    };
    CHECK(peak_with(budget * 100) >= tokens * size * (f32_logits ? 6 : 2));
    if (!on_gpu()) {  // There a GEMM's workspace counts too.
        CHECK(peak_with(budget) <= budget + 32 * tokens);
    }
}

TEST_CASE("The fused loss trains a table that is tied to an embedding", "[loss]") {
    constexpr std::int64_t size = 43;  // No multiple of 8.
    constexpr std::int64_t features = 12;
    const WeightLayout layout = GENERATE(WeightLayout::out_in, WeightLayout::in_out);
    const auto oriented = [&](const TensorView& view) {
        return layout == WeightLayout::out_in ? view : view.transposed();
    };
    Stream stream = device().make_stream();
    ParallelEmbedding embedding(
        world(),
        {.vocabulary_size = size, .features = features, .multiple_of = 8, .parameters = {.layout = layout}});
    ColumnParallelLinear head(world(), {.in_features = features,
                                        .out_features = {size},
                                        .multiple_of = 8,
                                        .parameters = {.layout = layout, .allocate = false}});
    const Parameter& table = embedding.parameter("weight");
    head.bind("0.weight", table.value, table.gradient);
    const Range ids = head.features();
    const WholeLoss whole(coarse_matrix(size, features, 4), Matrix(1, size), 12, DType::f32, DType::f32);
    assign(oriented(table.value), whole.weight.rows(ids), stream);

    // Four sequences of three tokens, with a weight for each sequence.
    const Range sequences = own_share(4);
    const Matrix inputs = random_integers(1, 12, 0, size - 1, 6);
    const Tensor input_ids = upload_vector(inputs, DType::i32, stream);
    const Tensor targets = upload_vector(whole.targets, DType::i32, stream);
    const Matrix by_sequence = random_matrix(4, 1, DType::f32, 7);
    const Tensor weights = upload(by_sequence, DType::f32, stream);
    const Tensor x({sequences.size(), 3, features}, DType::f32, stream);
    const Tensor dx(x.shape(), DType::f32, stream);
    const Tensor losses({4, 3}, DType::f32, stream);
    Saved saved = embedding.forward(input_ids.reshaped({4, 3}), x, stream);
    linear_cross_entropy(head, x, targets.reshaped({4, 3}), weights, losses, dx, stream,
                         {.max_logit_bytes = budget_for(5, head.partition(), 4)});
    embedding.backward(std::move(saved), dx, stream, {.accumulate = true});

    Matrix d_losses(1, 12);
    for (std::int64_t token = 0; token < 12; ++token) {
        d_losses(0, token) = by_sequence(token / 3, 0);
    }
    const Matrix hot = one_hot(inputs, size);
    const Matrix rows = matmul(hot, whole.weight);
    const ExpectedLoss expected(matmul(rows, whole.weight.transposed()), whole.targets, d_losses, 0);
    const Matrix gradient = matmul(expected.d_logits.transposed(), rows) +
                            matmul(hot.transposed(), matmul(expected.d_logits, whole.weight));
    CHECK(matches(losses.reshaped({12}), expected.losses, tolerance(DType::f32), stream));
    CHECK(matches(oriented(table.gradient), gradient.rows(ids), tolerance(DType::f32), stream));
}

TEST_CASE("The fused loss skips what is not wanted", "[loss]") {
    constexpr std::int64_t size = 40;
    constexpr std::int64_t tokens = 11;
    Stream stream = device().make_stream();
    const Partition vocabulary = Partition::balanced(size, world().size());
    const LinearCrossEntropyOptions options{.max_logit_bytes = budget_for(4, vocabulary, 4)};

    SECTION("with a frozen head, which may be quantised") {
        // Eighths up to 1, which FP8 holds exactly.
        const Matrix elements = scaled(random_integers(size, 16, -8, 8, 4), 0.125);
        const WholeLoss whole(scaled(elements, 0.5), Matrix(1, size), tokens, DType::f32, DType::f32);
        const LossOperands own(whole, DType::f32, own_share(tokens), stream);
        const bool is_quantized = GENERATE(false, true);
        const Tensor weight = is_quantized ? upload(elements.rows(own_share(size)), DType::e4m3, stream)
                                           : upload(whole.weight.rows(own_share(size)), DType::f32, stream);
        const Tensor scales = upload(Matrix(weight.size(0), 1, 0.5), DType::f32, stream);
        LinearTensors head{.weight = weight};
        if (is_quantized) {
            head.format = weight_format("fp8-channel");
            head.weight_scale = scales;
        }
        linear_cross_entropy(world(), vocabulary, head, own.x, own.targets, own.d_losses, own.losses, own.dx,
                             stream, options);
        CHECK(matches(own.losses, whole.losses, tolerance(DType::f32), stream));
        CHECK(matches(own.dx, whole.dx.rows(own_share(tokens)), dx_tolerance(DType::f32), stream));
    }
    SECTION("without d_losses") {
        const WholeLoss whole(coarse_matrix(size, 16, 4), Matrix(1, size), tokens, DType::f32, DType::f32);
        const LossOperands own(whole, DType::f32, own_share(tokens), stream);
        const Tensor weight = upload(whole.weight.rows(own_share(size)), DType::f32, stream);
        const Matrix sevens(weight.size(0), 16, 7);
        const Tensor gradient = upload(sevens, DType::f32, stream);
        linear_cross_entropy(world(), vocabulary, {.weight = weight, .weight_gradient = gradient}, own.x,
                             own.targets, {}, own.losses, {}, stream, options);
        CHECK(matches(own.losses, whole.losses, tolerance(DType::f32), stream));
        CHECK(matches(gradient, sevens, exact, stream));
    }
}

TEST_CASE("The fused loss names a bad target by its place among all tokens", "[loss]") {
    Stream stream = device().make_stream();
    ColumnParallelLinear head(world(), {.in_features = 4, .out_features = {10}});
    const Tensor x = upload(Matrix(7, 4), DType::f32, stream);
    Matrix wanted(1, 7);
    wanted(0, 5) = 10;
    wanted(0, 6) = -1;
    const Tensor targets = upload_vector(wanted, DType::i64, stream);
    const Tensor losses({7}, DType::f32, stream);
    BadIdMonitor monitor(device());
    linear_cross_entropy(head, x, targets, {}, losses, {}, stream,
                         {.max_logit_bytes = budget_for(2, head.partition(), 4), .sequence_parallel = false});
    const std::vector<float> values = to_vector<float>(losses, stream);
    CHECK((values[4] == Approx(std::log(10)) && std::isnan(values[5]) && std::isnan(values[6])));
    const BadId bad = monitor.take().value_or(BadId{});
    CHECK((bad.token == 5 && bad.id == 10 && bad.is_target));
    CHECK_FALSE(monitor.take());
}

TEST_CASE("The fused loss refuses bad arguments", "[loss]") {
    Stream stream = device().make_stream();
    const Group alone = Group::alone(device());
    ColumnParallelLinear head(alone, {.in_features = 4, .out_features = {10}});
    ColumnParallelLinear two(alone, {.in_features = 4, .out_features = {10, 10}});
    const Tensor x({3, 4}, DType::f32, stream);
    const Tensor dx({3, 4}, DType::f32, stream);
    const Tensor targets({3}, DType::i32, stream);
    const Tensor losses({3}, DType::f32, stream);
    const Tensor one({1}, DType::f32, stream);
    CHECK_THROWS_NAMING(linear_cross_entropy(two, x, targets, one, losses, dx, stream), InvalidArgument,
                        "linear_cross_entropy", "2 weights");
    CHECK_THROWS_NAMING(linear_cross_entropy(head, x, targets, {}, losses, dx, stream), InvalidArgument,
                        "no d_losses");
    CHECK_THROWS_NAMING(linear_cross_entropy(head, x, targets, one, losses, x, stream), InvalidArgument, "x",
                        "dx");
    CHECK_THROWS_NAMING(linear_cross_entropy(head, x, targets, losses, losses, dx, stream), InvalidArgument,
                        "d_losses", "losses");
    CHECK_THROWS_NAMING(linear_cross_entropy(head, x.rows({0, 2}), targets, one, losses, {}, stream),
                        InvalidArgument, "x", "[3, 4]");
    CHECK_THROWS_NAMING(
        linear_cross_entropy(head, x, targets, one, losses, dx, stream, {.max_logit_bytes = 0}),
        InvalidArgument, "max_logit_bytes is 0");
    CHECK_THROWS_NAMING(
        linear_cross_entropy(alone, Partition::balanced(9, 1), {head.parameters().front().value}, x, targets,
                             one, losses, dx, stream),
        InvalidArgument, "weight", "[9, 4]");
}

}  // namespace
}  // namespace weft::test

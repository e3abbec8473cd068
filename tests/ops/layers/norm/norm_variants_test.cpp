// An f32 residual stream, Gemma's 1 + weight, and a norm of each head.

#include <numeric>
#include <utility>

#include <weft/error.hpp>
#include <weft/fill.hpp>
#include <weft/moe.hpp>
#include <weft/vocabulary.hpp>

#include "ops/layers/norm/norm_trial.hpp"
#include "ops/pipeline/peer_support.hpp"
#include "reference/norm_reference.hpp"

namespace weft::test {
namespace {

/// Turns each of the minor options with a period of its own.
NormCase with_f32_sum(NormCase norm_case, int turn) {
    norm_case.f32_sum = true;
    norm_case.kind = turn % 2 == 0 ? NormKind::rms : NormKind::layer;
    norm_case.dtype = turn % 3 == 0 ? DType::f16 : DType::bf16;
    norm_case.f32_residual = turn % 5 < 4;
    norm_case.in_place = turn % 7 < 3;
    norm_case.f32_parameters = turn % 11 < 4;
    norm_case.zero_centered = turn % 13 < 6;
    return norm_case;
}

TEST_CASE("a norm keeps a residual stream in f32, at any width and strides", "[norm]") {
    int turn = 0;
    for (const std::int64_t columns : {7, 8, 264, 520, 4096, 8192, 8200}) {
        for (const Layout& layout : {Layout{}, Layout{.padding = 8}, Layout{.offset = 1}}) {
            for (const bool f32_source : {false, true}) {
                ++turn;
                check_norm(with_f32_sum({.rows = 5,
                                         .columns = columns,
                                         .residual = turn % 9 > 1,
                                         .layout = layout,
                                         .f32_source = f32_source},
                                        turn + turn / 6));
            }
        }
    }
}

TEST_CASE("an f32 residual stream passes through every reduction", "[norm][fused]") {
    int turn = 0;
    for (const NormSource source : {NormSource::terms, NormSource::row, NormSource::mlp}) {
        for (const Overlap overlap : {Overlap::off, Overlap::ring, Overlap::peer}) {
            for (const bool sequence_parallel : {true, false}) {
                for (const bool f32_source : {false, true}) {
                    ++turn;
                    check_norm(with_f32_sum({.source = source,
                                             .rows = turn % 9 == 0 ? 1 : 11,
                                             .residual = turn % 7 > 0,
                                             .sequence_parallel = sequence_parallel,
                                             .overlap = overlap,
                                             .layout = {.padding = turn % 3 == 0 ? 3 : 0},
                                             .f32_source = f32_source},
                                            turn + turn / 4));
                }
            }
        }
    }
}

TEST_CASE("an embedding starts an f32 residual stream, and experts add to it", "[norm][fused][moe]") {
    constexpr DType half = DType::bf16;
    Stream stream = device().make_stream();
    const bool sequence_parallel = GENERATE(true, false);
    const Range own = sequence_parallel ? rows_held(5) : Range{0, 5};
    ParallelEmbedding embedding(world(), {.vocabulary_size = 5, .features = 24, .dtype = half});
    // With one expert for each token, the ranks' partial sums add up exactly.
    ParallelMoe moe(
        world(),
        {.features = 24, .hidden_features = 8, .routing = {.experts = 4, .top_k = 1}, .dtype = half});
    Norm norm(world(), {.features = 24, .dtype = half, .zero_centered = true});
    const Matrix table = scaled(random_matrix(5, 24, half, 1), 4);
    assign(embedding.parameter("weight").value, table.rows(rows_held(5)), stream);
    Matrix in_order(1, 5);
    std::iota(in_order.values().begin(), in_order.values().end(), 0);
    const GuardedTensor residual({own.size(), 24}, DType::f32, stream);
    const GuardedTensor normed(residual.shape(), half, stream);
    const GuardedTensor alone(residual.shape(), half, stream);
    const auto check_stream = [&](const Matrix& expected) {
        CHECK(matches(residual, rounded(expected, DType::f32), exact, stream));
        CHECK(matches(normed, NormReference(expected, Matrix(1, 24, 1), false, 1e-5).normed(),
                      tolerance(half), stream));
    };

    const ForwardOptions plain{.total_tokens = 5,
                               .sequence_parallel = sequence_parallel,
                               .overlap = GENERATE(Overlap::off, Overlap::ring, Overlap::peer),
                               .inference = true};
    ForwardOptions fused = plain;
    fused.norm = norm.into(normed);
    embedding.forward(upload_vector(in_order, DType::i64, stream), residual, stream, fused);
    check_stream(table.rows(own));

    moe.forward(normed, alone, stream, plain);
    fused.residual = residual;
    moe.forward(normed, residual, stream, fused);
    check_stream(table.rows(own) + download(alone, stream));
}

TEST_CASE("a zero-centred weight starts at zero, and joins its one in fp32", "[norm]") {
    Stream stream = device().make_stream();
    Norm norm(Group::alone(device()),
              {.features = 8, .epsilon = 0, .dtype = DType::bf16, .bias = true, .zero_centered = true});
    CHECK(matches(norm.parameter("weight").value, Matrix(1, 8), exact, stream));

    constexpr double lost_beside_one = 1.0 / 1024;
    fill(norm.parameter("weight").value, lost_beside_one, stream);
    fill(norm.parameter("bias").value, -1, stream);
    const Tensor x = upload(Matrix(2, 8, 1), DType::bf16, stream);
    norm.forward(x, x, stream, {.inference = true});
    CHECK(matches(x, Matrix(2, 8, lost_beside_one), tolerance(DType::bf16), stream));
}

TEST_CASE("a norm of each head matches fp64, on ranks with unequal numbers of heads", "[norm]") {
    constexpr DType half = DType::bf16;
    constexpr std::int64_t tokens = 37;
    Stream stream = device().make_stream();
    const std::int64_t size = GENERATE(64, 80, 128, 256);
    const std::int64_t all_heads = 2 * world().size() - 1;
    const Range heads = rows_held(all_heads);
    const Range own{heads.begin * tokens, heads.end * tokens};
    const Matrix q = random_matrix(all_heads * tokens, size, half, 1);
    const Matrix dy = random_matrix(q.height(), size, half, 2);
    const Matrix weight = random_matrix(1, size, DType::f32, 3);
    Norm norm(world(),
              {.features = size, .dtype = half, .parameters = {.dtype = DType::f32}, .zero_centered = true});
    assign(norm.parameter("weight").value, weight, stream);
    const Shape shape{tokens, heads.size(), size};
    const GuardedTensor x(shape, half, stream);
    const GuardedTensor normed(shape, half, stream);
    const GuardedTensor gradient(shape, half, stream);
    assign(x, q.rows(own), stream);
    assign(gradient, dy.rows(own), stream);

    norm.backward(norm.forward(x, normed, stream, {.sharded_rows = true}), gradient, gradient, stream);
    const NormReference reference(q, weight + Matrix(1, size, 1), false, 1e-5);
    CHECK(matches(normed, reference.normed().rows(own), tolerance(half), stream));
    CHECK(matches(gradient, reference.input_gradient(dy).rows(own), tolerance(half), stream));
    CHECK(matches(norm.parameter("weight").gradient, reference.weight_gradient(dy), tolerance(DType::f32),
                  stream));
}

TEST_CASE("a norm refuses to round an f32 residual stream", "[norm]") {
    Stream stream = device().make_stream();
    const Group alone = Group::alone(device());
    const auto matrix = [&](DType dtype) { return upload(Matrix(4, 8, 1), dtype, stream); };
    const Tensor x = matrix(DType::bf16);
    const Tensor normed = matrix(DType::bf16);
    const Tensor narrow = matrix(DType::bf16);
    const Tensor wide = matrix(DType::f32);
    const Tensor other_wide = matrix(DType::f32);
    Norm norm(alone, {.features = 8, .dtype = DType::bf16});
    RowParallelLinear row(alone, {.in_features = 8, .out_features = 8, .dtype = DType::bf16});

    CHECK_THROWS_NAMING(norm.forward(x, normed, stream, {.residual = wide, .sum = narrow}), InvalidArgument,
                        "residual is f32", "a sum in f32");
    CHECK_THROWS_NAMING(norm.forward(wide, normed, stream, {.sum = narrow}), InvalidArgument, "x is f32");
    CHECK_THROWS_NAMING(norm.reduce_and_forward(x, normed, stream, {.inference = true, .residual = wide}),
                        InvalidArgument, "a sum in f32");
    CHECK_THROWS_NAMING(norm.forward(x, normed, stream, {.sum = matrix(DType::f16)}), InvalidArgument, "sum",
                        "f16");
    CHECK_THROWS_NAMING(row.forward(x, wide, stream), InvalidArgument, "y", "f32");
    CHECK_THROWS_NAMING(row.forward(x, narrow, stream, {.residual = wide, .norm = norm.into(normed)}),
                        InvalidArgument, "residual", "f32");

    Saved saved = norm.forward(wide, normed, stream);
    CHECK_THROWS_NAMING(norm.backward(std::move(saved), x, narrow, stream), InvalidArgument, "d_sum", "bf16");
    CHECK_THROWS_NAMING(norm.backward(std::move(saved), other_wide, {}, stream), InvalidArgument, "d_normed",
                        "f32");
    CHECK_THROWS_NAMING(norm.backward(std::move(saved), x, {}, other_wide, stream), InvalidArgument, "d_x",
                        "f32");
    norm.backward(std::move(saved), x, other_wide, x, stream);
}

}  // namespace
}  // namespace weft::test

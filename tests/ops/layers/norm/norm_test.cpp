#include <array>
#include <limits>
#include <utility>

#include <weft/error.hpp>
#include <weft/fill.hpp>
#include <weft/vocabulary.hpp>

#include "kernels/norm/normed_sum.hpp"
#include "ops/layers/norm/norm_trial.hpp"
#include "ops/pipeline/peer_support.hpp"
#include "reference/norm_reference.hpp"

namespace weft::test {
namespace {

constexpr std::array dtypes{DType::bf16, DType::f16, DType::f32};
constexpr std::array kinds{NormKind::rms, NormKind::layer};
constexpr std::array overlaps{Overlap::off, Overlap::ring, Overlap::peer};
constexpr std::array reducing_sources{NormSource::terms, NormSource::row, NormSource::mlp};

/// Turns each of the minor options with a period of its own.
NormCase varied(NormCase norm_case, int turn) {
    norm_case.kind = kinds[turn % 2];
    norm_case.dtype = dtypes[turn % 3];
    norm_case.accumulate = turn % 4 < 2;
    norm_case.f32_parameters = turn % 5 < 2;
    norm_case.in_place = turn % 7 < 3;
    norm_case.zero_centered = turn % 11 < 4;
    return norm_case;
}

TEST_CASE("a norm of any width matches fp64", "[norm]") {
    // Around a packet, a chunk, and what a warp and a whole block hold in registers.
    int turn = 0;
    for (const std::int64_t columns :
         {1, 7, 8, 128, 251, 256, 264, 1024, 1032, 2051, 5120, 8192, 16384, 16392}) {
        for (int repeat = 0; repeat < 3; ++repeat, ++turn) {
            check_norm(varied({.rows = 5, .columns = columns, .residual = turn % 8 < 6}, turn));
        }
    }
}

TEST_CASE("a norm takes any number of rows", "[norm]") {
    // The last four give backward's teams several rows, and forward's their fewest warps.
    int turn = 0;
    for (const auto& [rows, columns] :
         {std::pair{0, 72}, {1, 72}, {2, 72}, {4301, 264}, {33801, 24}, {25403, 136}, {1061, 1032}}) {
        for (const bool sequence_parallel : {true, false}) {
            if (rows < 100 || !sequence_parallel) {
                check_norm(varied({.rows = rows, .columns = columns, .sequence_parallel = sequence_parallel},
                                  turn++));
            }
        }
    }
}

TEST_CASE("a norm takes any strides, and they do not change its bits", "[norm]") {
    int turn = 0;
    for (const Layout& layout :
         {Layout{.column_major = true}, Layout{.padding = 8}, Layout{.step = 2}, Layout{.offset = 1}}) {
        for (const std::int64_t columns : {72, 2312, 8456}) {
            check_norm(varied({.rows = 3, .columns = columns, .sequence_parallel = false, .layout = layout},
                              turn++));
        }
    }
}

TEST_CASE("a norm fuses into every reduction", "[norm][fused]") {
    int turn = 0;
    for (const NormSource source : reducing_sources) {
        for (const Overlap overlap : overlaps) {
            for (const bool sequence_parallel : {true, false}) {
                for (const bool residual : {true, false}) {
                    check_norm(varied({.source = source,
                                       .residual = residual,
                                       .sequence_parallel = sequence_parallel,
                                       .overlap = overlap},
                                      turn++));
                }
                ++turn;
            }
        }
    }
}

TEST_CASE("a fused norm takes ragged strided rows, and ranks without any", "[norm][fused]") {
    int turn = 0;
    for (const Overlap overlap : overlaps) {
        for (const bool sequence_parallel : {true, false}) {
            for (const std::int64_t rows : {0, 1, 9}) {
                ++turn;
                check_norm(varied({.source = reducing_sources[(turn + turn / 3) % 3],
                                   .rows = rows,
                                   .columns = 37,
                                   .sequence_parallel = sequence_parallel,
                                   .overlap = overlap,
                                   .layout = {.column_major = turn % 2 == 0, .padding = 3}},
                                  turn));
            }
        }
    }
}

TEST_CASE("a norm fuses into an embedding", "[norm][fused]") {
    Stream stream = device().make_stream();
    const bool sequence_parallel = GENERATE(true, false);
    const Range own = sequence_parallel ? rows_held(5) : Range{0, 5};
    const Matrix table = random_matrix(5, 24, DType::f32, 1);
    ParallelEmbedding embedding(world(), {.vocabulary_size = 5, .features = 24});
    Norm norm(world(), {.features = 24});
    assign(embedding.parameter("weight").value, table.rows(rows_held(5)), stream);
    const std::array<std::int64_t, 5> in_order{0, 1, 2, 3, 4};
    const Tensor ids({5}, DType::i64, stream);
    copy_from_host(host_view(in_order.data(), {5}), ids, stream);
    const GuardedTensor y({own.size(), 24}, DType::f32, stream);
    const GuardedTensor normed(y.shape(), DType::f32, stream);

    Saved saved = embedding.forward(ids, y, stream,
                                    {.sequence_parallel = sequence_parallel,
                                     .overlap = GENERATE(from_range(overlaps)),
                                     .norm = norm.into(normed)});
    norm.backward(saved.take_norm(), normed, {}, stream);
    const NormReference reference(table, Matrix(1, 24, 1), false, 1e-5);
    CHECK(matches(y, table.rows(own), exact, stream));
    CHECK(matches(normed, reference.normed().rows(own), tolerance(DType::f32), stream));
    CHECK(matches(norm.parameter("weight").gradient, reference.weight_gradient(reference.normed()),
                  tolerance(DType::f32), stream));
}

TEST_CASE("more terms than one kernel takes are summed first", "[norm]") {
    Stream stream = device().make_stream();
    const Matrix term = random_integers(3, 40, -7, 7, 1);
    const Matrix weight = random_matrix(1, 40, DType::f32, 2);
    const Tensor on_device = upload(term, DType::bf16, stream);
    const Tensor weight_on_device = upload_vector(weight, DType::f32, stream);
    for (const int count : {16, 17}) {
        const GuardedTensor sum(term.shape(), DType::bf16, stream);
        const GuardedTensor normed(term.shape(), DType::bf16, stream);
        detail::sum_with_addends(std::vector<TensorView>(count, on_device), {}, sum,
                                 {.weight = weight_on_device, .normed = normed}, stream);
        CHECK(matches(sum, scaled(term, count), exact, stream));
        CHECK(
            matches(normed, NormReference(term, weight, false, 0).normed(), tolerance(DType::bf16), stream));
    }
}

TEST_CASE("a new norm only standardizes, and a large mean costs it no precision", "[norm]") {
    Stream stream = device().make_stream();
    Norm norm(world(), {.features = 4, .kind = NormKind::layer, .epsilon = 0, .bias = true});
    CHECK(norm.parameter("weight").shard.replicas == world().size());
    const Matrix signs = [] {
        Matrix values(6, 4, 1);
        for (std::int64_t row = 0; row < 6; ++row) {
            values(row, row % 2) = values(row, 3) = -1;
        }
        return values;
    }();
    const Tensor x = upload(scaled(signs, 0.5) + Matrix(1, 4, 1e6), DType::f32, stream);
    const TensorView batched = x.reshaped({3, 2, 4});
    CHECK_FALSE(norm.forward(batched, batched, stream, {.inference = true}));
    CHECK(matches(x, signs, exact, stream));
}

TEST_CASE("inference needs no sum, and may write the norm over its input", "[norm][fused]") {
    Stream stream = device().make_stream();
    const Overlap overlap = GENERATE(from_range(overlaps));
    const std::int64_t columns = GENERATE(16, 13);
    const Matrix values = random_integers(5, columns, -3, 3, 1);
    const Matrix addend = random_integers(5, columns, -3, 3, 2);
    const Tensor x = upload(values, DType::f32, stream);
    const Tensor residual = upload(addend, DType::f32, stream);
    Norm norm(world(), {.features = columns, .epsilon = 1});
    const auto check_and_reset = [&](const Matrix& sum) {
        const NormReference reference(sum, Matrix(1, columns, 1), false, 1);
        CHECK(matches(x, reference.normed(), tolerance(DType::f32), stream));
        assign(x, values, stream);
    };
    const NormForwardOptions options{
        .sequence_parallel = false, .overlap = overlap, .inference = true, .residual = residual};
    norm.forward(x, x, stream, options);
    check_and_reset(values + addend);
    norm.reduce_and_forward(x, x, stream, options);
    check_and_reset(scaled(values, world().size()) + addend);

    // A decode step's two buffers.
    ParallelMlp mlp(world(), {.in_features = columns});
    const Tensor y(x.shape(), DType::f32, stream);
    ForwardOptions decode{
        .sequence_parallel = false, .overlap = overlap, .inference = true, .residual = residual};
    mlp.forward(x, y, stream, decode);
    decode.norm = norm.into(x);
    CHECK_FALSE(mlp.forward(x, residual, stream, decode).take_norm());
    CHECK(matches(residual, download(y, stream), tolerance(DType::f32), stream));
    check_and_reset(download(y, stream));
}

TEST_CASE("a norm's backward computes only what is wanted", "[norm]") {
    Stream stream = device().make_stream();
    const Matrix x = random_matrix(7, 24, DType::f32, 1);
    const Matrix dy = random_matrix(7, 24, DType::f32, 2);
    const Matrix weight = random_matrix(1, 24, DType::f32, 3);
    const NormReference reference(x, weight, false, 1e-5);
    const Range own = rows_held(7);
    const Tensor own_x = upload(x.rows(own), DType::f32, stream);
    const Tensor own_dy = upload(dy.rows(own), DType::f32, stream);
    const Tensor lost_x(own_x.shape(), DType::f32, stream);
    const Tensor normed(own_x.shape(), DType::f32, stream);
    const Tensor whole_weight = upload_vector(weight, DType::f32, stream);
    const GuardedTensor gradient({24}, DType::f32, stream);
    fill(lost_x, 1, stream);
    const auto step = [&](const NormTensors& tensors, const TensorView& dx) {
        norm_backward(norm_forward(world(), lost_x, tensors, normed, stream), tensors, own_dy, dx, stream,
                      {.x = own_x});
    };
    step({.weight = whole_weight, .weight_gradient = gradient}, {});
    CHECK(matches(gradient, reference.weight_gradient(dy), tolerance(DType::f32), stream));
    step({.weight = whole_weight, .bias_gradient = gradient}, {});
    CHECK(matches(gradient, column_sums(dy), tolerance(DType::f32), stream));
    step({.weight = whole_weight}, own_dy);
    CHECK(matches(own_dy, reference.input_gradient(dy).rows(own), tolerance(DType::f32), stream));
}

TEST_CASE("a norm refuses bad arguments by name", "[norm]") {
    Stream stream = device().make_stream();
    const Group alone = Group::alone(device());
    const Tensor storage({5, 4, 8}, DType::f32, stream);
    fill(storage, 1, stream);
    const auto matrix = [&](std::int64_t index) { return storage.rows({index, index + 1}).reshaped({4, 8}); };
    const TensorView x = matrix(0);
    const TensorView y = matrix(1);
    const TensorView normed = matrix(2);
    const Tensor halves({4, 8}, DType::f16, stream);
    const float nan = std::numeric_limits<float>::quiet_NaN();
    Norm norm(alone, {.features = 8});
    Norm other(alone, {.features = 8});

    CHECK_THROWS_NAMING(Norm(alone, {}), InvalidArgument, "features is 0");
    CHECK_THROWS_NAMING(Norm(alone, {.features = 8, .epsilon = nan}), InvalidArgument, "epsilon is nan");
    CHECK_THROWS_NAMING(norm_forward(alone, x, {}, y, stream), InvalidArgument, "the norm's weight");
    CHECK_THROWS_NAMING(norm.forward(x.columns({0, 4}), y.columns({0, 4}), stream), InvalidArgument,
                        "the norm's weight", "[4]");
    CHECK_THROWS_NAMING(norm.forward(x, halves, stream), InvalidArgument, "normed", "f16");
    CHECK_THROWS_NAMING(norm.forward(x, normed, stream, {.residual = y}), InvalidArgument, "requires a sum");
    CHECK_THROWS_NAMING(norm.forward(x, x, stream), InvalidArgument, "in place requires a sum");
    CHECK_THROWS_NAMING(norm.forward(x, y, stream, {.sum = y}), InvalidArgument, "normed", "sum");
    CHECK_THROWS_NAMING(norm.reduce_and_forward(x, y, stream), InvalidArgument, "reduction requires a sum");

    RowParallelLinear row(alone, {.in_features = 8, .out_features = 8});
    ColumnParallelLinear column(alone, {.in_features = 8, .out_features = {8}});
    Norm foreign(world(), {.features = 8});
    Norm unbound(alone, {.features = 8, .parameters = {.allocate = false}});
    const ForwardOptions fused{.norm = norm.into(normed)};
    CHECK_THROWS_NAMING(column.forward(x, y, stream, fused), InvalidArgument, "takes no norm");
    CHECK_THROWS_NAMING(row.forward_unreduced(x, y, stream, fused), InvalidArgument, "takes no norm");
    CHECK_THROWS_NAMING(row.forward(x, normed, stream, fused), InvalidArgument, "y", "normed");
    CHECK_THROWS_NAMING(row.forward(x, y, stream, {.norm = foreign.into(normed)}), InvalidArgument,
                        "another group");
    CHECK_THROWS_NAMING(row.forward(x, y, stream, {.norm = unbound.into(normed)}), InvalidArgument,
                        "neither allocated nor bound");

    Saved saved = row.forward(x, y, stream, fused);
    Saved of_norm = saved.take_norm();
    CHECK_FALSE(saved.take_norm());
    const auto backward = [&](Norm& layer, Saved& state, const TensorView& d_sum) {
        layer.backward(std::move(state), matrix(3), d_sum, stream);
    };
    CHECK_THROWS_NAMING(backward(norm, saved, matrix(4)), InvalidArgument, "row linear forward");
    CHECK_THROWS_NAMING(backward(other, of_norm, matrix(4)), InvalidArgument, "another layer");
    CHECK_THROWS_NAMING(backward(norm, of_norm, y), InvalidArgument, "d_sum");
    backward(norm, of_norm, matrix(4));
    CHECK_FALSE(of_norm);
    CHECK_THROWS_NAMING(backward(norm, of_norm, matrix(4)), InvalidArgument, "take_norm() before");
    row.backward(std::move(saved), matrix(4), matrix(3), stream);
}

}  // namespace
}  // namespace weft::test

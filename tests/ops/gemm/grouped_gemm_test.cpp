#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include <weft/copy.hpp>
#include <weft/grouped_gemm.hpp>

#include "reference/compare.hpp"
#include "reference/moe_reference.hpp"
#include "support/catch.hpp"
#include "support/environment.hpp"

namespace weft::test {
namespace {

using Indices = std::vector<std::int64_t>;

Tensor upload_indices(const Indices& indices, Stream& stream) {
    Tensor tensor({std::ssize(indices)}, DType::i32, stream);
    copy_from_host(host_view(indices.data(), tensor.shape()), tensor, stream);
    return tensor;
}

/// A grouped product's sizes, and the random tensors that its tests share.
struct GroupedCase {
    std::int64_t groups() const { return std::ssize(loads); }
    std::int64_t rows() const { return offsets().back(); }
    Indices offsets() const {
        Indices sums(loads.size() + 1);
        std::partial_sum(loads.begin(), loads.end(), sums.begin() + 1);
        return sums;
    }
    Range rows_of(std::int64_t group) const { return {offsets()[group], offsets()[group + 1]}; }

    /// Rows of a matrix of 50, with repeats and some that it does not have.
    Indices order() const {
        const Matrix drawn = random_integers(1, rows(), -2, 51, 9);
        return {drawn.values().begin(), drawn.values().end()};
    }

    /// a b[g] + bias[g] on each group's rows, for b folded to [groups * k, n].
    Matrix product(const Matrix& a, const Matrix& b, const Matrix& bias) const {
        Matrix d(rows(), n);
        for (std::int64_t g = 0; g < groups(); ++g) {
            const Matrix part =
                matmul(a.rows(rows_of(g)), b.rows({g * k, (g + 1) * k})) + bias.rows({g, g + 1});
            std::ranges::copy(part.values(), d.values().begin() + rows_of(g).begin * n);
        }
        return d;
    }

    GuardedTensor stacked(const Matrix& folded, std::int64_t height, Stream& stream) const {
        GuardedTensor tensor({groups(), height, folded.width()}, dtype, stream, weights);
        assign(tensor, folded, stream);
        return tensor;
    }

    Indices loads;
    std::int64_t k;
    std::int64_t n;
    DType dtype;
    Layout activations{};
    Layout weights{};
};

/// Whole, ragged and empty tiles along each axis, and more groups than a warp has lanes.
std::vector<GroupedCase> grouped_cases() {
    Indices many(70, 1);
    std::fill_n(many.begin() + 20, 45, 0);
    many.back() = 130;
    return {{{3, 0, 2}, 24, 16, DType::f32},
            {{129, 0, 128, 65}, 72, 136, DType::bf16, {}, {.column_major = true}},
            {{0, 257, 1}, 64, 200, DType::f16},
            {{70, 140},
             37,
             131,
             DType::f32,
             {.stride_multiple = 8},
             {.column_major = true, .stride_multiple = 8}},
            {{5, 66}, 35, 67, DType::bf16, {.padding = 1, .offset = 1}, {.step = 2}},
            {{9, 4}, 16, 9, DType::f16, {.column_major = true}, {.stride_multiple = 8}},
            {many, 8, 8, DType::bf16},
            {{3, 0, 70, 17}, 200, 136, DType::f16, {}, {.column_major = true}},
            {{300, 0, 390}, 136, 392, DType::bf16},
            {{4, 1}, 0, 8, DType::bf16},
            {{4, 1}, 8, 0, DType::f32},
            {{0, 0}, 8, 8, DType::f16},
            {{}, 8, 8, DType::f32}};
}

TEST_CASE("A grouped GEMM gathers rows, adds biases and accumulates", "[grouped]") {
    Stream stream = device().make_stream();
    for (const GroupedCase& c : grouped_cases()) {
        CAPTURE(c.loads, c.k, c.n);
        const Matrix a = random_matrix(50, c.k, c.dtype, 1);
        const Matrix b = random_matrix(c.groups() * c.k, c.n, c.dtype, 2);
        const Matrix bias = random_matrix(c.groups(), c.n, DType::f32, 3);
        const Matrix expected = c.product(gathered(a, c.order()), b, bias);
        const GuardedTensor on_a(a, c.dtype, stream, c.activations);
        const GuardedTensor on_b = c.stacked(b, c.k, stream);
        const Tensor on_bias = upload(bias, DType::f32, stream);
        const Tensor offsets = upload_indices(c.offsets(), stream);
        const Tensor order = upload_indices(c.order(), stream);
        GroupedGemmOptions options{.epilogue = LinearEpilogue{.bias = on_bias}, .a_rows = order};

        const GuardedTensor d(expected.shape(), c.dtype, stream, c.activations);
        grouped_gemm(on_a, on_b, offsets, d, stream, options);
        CHECK(matches(d, expected, tolerance(c.dtype), stream));

        const Matrix before = random_matrix(c.rows(), c.n, DType::f32, 4);
        const GuardedTensor wide(before, DType::f32, stream, c.activations);
        options.accumulate = true;
        grouped_gemm(on_a, on_b, offsets, wide, stream, options);
        CHECK(matches(wide, expected + before, tolerance(DType::f32), stream));
    }
}

TEST_CASE("A grouped GEMM applies an activation, and its gradient in place", "[grouped]") {
    Stream stream = device().make_stream();
    int turn = 0;
    for (const GroupedCase& c : grouped_cases()) {
        const Activation other = std::array{Activation::gelu, Activation::geglu, Activation::sqrelu,
                                            Activation::gelu_tanh, Activation::relu}[turn++ % 5];
        for (const Activation activation : {Activation::swiglu, other}) {
            CAPTURE(c.loads, c.k, c.n, to_string(activation));
            const bool gated = is_gated(activation);
            const auto clamp = activation == Activation::swiglu && turn % 2 == 0
                                   ? std::optional(SwigluClamp{.limit = 1.25F})
                                   : std::nullopt;
            const double deviation = 1 / std::sqrt(static_cast<double>(c.k) + 1);
            const Matrix a = random_matrix(c.rows(), c.k, c.dtype, 1);
            const Matrix up = random_matrix(c.groups() * c.k, c.n, c.dtype, 2, deviation);
            const Matrix gate = random_matrix(c.groups() * c.k, c.n, c.dtype, 3, deviation);
            const Matrix bias = random_matrix(c.groups(), c.n, c.dtype, 4);
            const GuardedTensor on_a(a, c.dtype, stream, c.activations);
            const GuardedTensor on_up = c.stacked(up, c.k, stream);
            const GuardedTensor on_gate = gated ? c.stacked(gate, c.k, stream) : GuardedTensor();
            const Tensor on_bias = upload(bias, c.dtype, stream);
            const Tensor offsets = upload_indices(c.offsets(), stream);
            const auto output = [&] {
                return GuardedTensor({c.rows(), c.n}, c.dtype, stream, c.activations);
            };
            const GuardedTensor z = output();
            const GuardedTensor g = gated ? output() : GuardedTensor();
            const GuardedTensor h = output();
            grouped_gemm(on_a, on_up, offsets, h, stream,
                         {.epilogue =
                              ActivationEpilogue{
                                  activation, {}, z, on_gate, gated ? TensorView(on_bias) : TensorView(), g},
                          .clamp = clamp});
            const Matrix no_bias(c.groups(), c.n);
            const Matrix p = c.product(a, up, no_bias);
            CHECK(matches(z, p, tolerance(c.dtype), stream));
            if (gated) {
                CHECK(matches(g, c.product(a, gate, bias), tolerance(c.dtype), stream));
            }
            const ActivationReference f(activation, clamp, download(z, stream),
                                        gated ? download(g, stream) : Matrix());
            CHECK(matches(h, f.output, tolerance(c.dtype, 2), stream));

            const GuardedTensor rebuilt = output();
            const GuardedTensor bias_gradient(no_bias.shape(), DType::f32, stream);
            grouped_gemm(on_a, on_up, offsets, z, stream,
                         {.epilogue = ActivationGradientEpilogue{activation, z, g, g, rebuilt, bias_gradient},
                          .clamp = clamp});
            CHECK(matches(rebuilt, f.output, tolerance(c.dtype, 2), stream));
            CHECK(matches(z, multiplied(p, f.z_slope), tolerance(c.dtype, 2), stream));
            if (gated) {
                CHECK(matches(g, multiplied(p, f.gate_slope), tolerance(c.dtype, 2), stream));
            }
            const Matrix dz = download(z, stream);
            Matrix sums = no_bias;
            for (std::int64_t group = 0; group < c.groups(); ++group) {
                std::ranges::copy(column_sums(dz.rows(c.rows_of(group))).values(),
                                  sums.values().begin() + group * c.n);
            }
            CHECK(matches(bias_gradient, sums, tolerance(DType::f32), stream));
        }
    }
}

TEST_CASE("Along k, an empty group gives zeros, or is left as it is when accumulating", "[grouped]") {
    Stream stream = device().make_stream();
    for (const GroupedCase& c : grouped_cases()) {
        CAPTURE(c.loads, c.k, c.n);
        const std::int64_t m = 2 * c.k;
        const Matrix a = random_matrix(c.rows(), m, c.dtype, 1);
        const Matrix b = random_matrix(50, c.n, c.dtype, 2);
        const Matrix b_rows = gathered(b, c.order());
        Matrix expected(c.groups() * m, c.n);
        for (std::int64_t g = 0; g < c.groups(); ++g) {
            std::ranges::copy(matmul(a.rows(c.rows_of(g)).transposed(), b_rows.rows(c.rows_of(g))).values(),
                              expected.values().begin() + g * m * c.n);
        }
        const GuardedTensor on_a(a, c.dtype, stream, c.activations);
        const GuardedTensor on_b(b, c.dtype, stream, c.activations);
        const Tensor offsets = upload_indices(c.offsets(), stream);
        const Tensor order = upload_indices(c.order(), stream);
        const GuardedTensor d({c.groups(), m, c.n}, DType::f32, stream, c.weights);  // Starts as NaN.
        grouped_gemm_along_k(on_a, on_b, offsets, d, stream, {.b_rows = order});
        CHECK(matches(d, expected, tolerance(DType::f32), stream));
        grouped_gemm_along_k(on_b, on_a, offsets, d.transposed(), stream,
                             {.a_rows = order, .accumulate = true});
        CHECK(matches(d, scaled(expected, 2), tolerance(DType::f32), stream));
    }
}

TEST_CASE("Rows of no group are not touched, whatever the offsets say", "[grouped]") {
    Stream stream = device().make_stream();
    Matrix a(8, 8, std::nan(""));
    std::fill(a.values().begin() + 16, a.values().begin() + 56, 1);  // Rows 2 to 6.
    const GuardedTensor on_a(a, DType::bf16, stream);
    const Tensor b = upload(Matrix(16, 8, 1), DType::bf16, stream);
    const GuardedTensor d(Matrix(8, 8, 5), DType::bf16, stream);
    const Tensor offsets = upload_indices({2, 4, 7}, stream);
    grouped_gemm(on_a, b.reshaped({2, 8, 8}), offsets, d, stream);
    CHECK(to_vector<float>(d.columns({7, 8}), stream) == std::vector<float>{5, 5, 8, 8, 8, 8, 8, 5});
    const GuardedTensor dw({2, 8, 8}, DType::bf16, stream);
    grouped_gemm_along_k(on_a, on_a, offsets, dw, stream);
    CHECK(matches(dw.rows({0, 1}), Matrix(8, 8, 2), exact, stream));
    CHECK(matches(dw.rows({1, 2}), Matrix(8, 8, 3), exact, stream));

    const GuardedTensor few({5, 8}, DType::bf16, stream);
    grouped_gemm(on_a.rows({2, 7}), b.reshaped({2, 8, 8}), upload_indices({-9, 1 << 30, -4}, stream), few,
                 stream);
    CHECK(matches(few, Matrix(5, 8, 8), exact, stream));
}

TEST_CASE("A grouped GEMM names what is wrong with its arguments", "[grouped]") {
    Stream stream = device().make_stream();
    const Tensor a({4, 8}, DType::bf16, stream);
    const Tensor b({2, 8, 8}, DType::bf16, stream);
    const Tensor d({4, 8}, DType::bf16, stream);
    const Tensor offsets = upload_indices({0, 1, 4}, stream);
    const auto with = [&](const GroupedGemmOptions& options) {
        grouped_gemm(a, b, offsets, d, stream, options);
    };
    CHECK_THROWS_NAMING(grouped_gemm(a, b, offsets.rows({0, 2}), d, stream), InvalidArgument, "b",
                        "[1, 8, 8]");
    CHECK_THROWS_NAMING(grouped_gemm(a, b, Tensor({3}, DType::i64, stream), d, stream), InvalidArgument,
                        "offsets", "i32");
    CHECK_THROWS_NAMING(grouped_gemm(a, a, offsets, d, stream), InvalidArgument, "3 axes");
    CHECK_THROWS_NAMING(grouped_gemm(a, b, offsets, a, stream), InvalidArgument, "overlap");
    CHECK_THROWS_NAMING(with({.a_rows = offsets}), InvalidArgument, "d", "[3, 8]");
    CHECK_THROWS_NAMING(with({.epilogue = ActivationEpilogue{Activation::swiglu}}), InvalidArgument,
                        "gate_b");
    CHECK_THROWS_NAMING(with({.epilogue = ActivationEpilogue{}, .clamp = SwigluClamp{}}), InvalidArgument,
                        "swiglu");
    CHECK_THROWS_NAMING(with({.epilogue = ActivationEpilogue{}, .accumulate = true}), InvalidArgument,
                        "accumulate");
    CHECK_THROWS_NAMING(with({.epilogue = LinearEpilogue{.residual = d}}), InvalidArgument, "residual");
    CHECK_THROWS_NAMING(grouped_gemm_along_k(a, d.rows({0, 3}), offsets, b, stream), InvalidArgument,
                        "equally many");
}

}  // namespace
}  // namespace weft::test

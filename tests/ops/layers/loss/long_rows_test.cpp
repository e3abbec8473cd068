// The fused loss on rows as long as a real vocabulary's, which a GPU sums and differentiates in one kernel.

#include <limits>

#include <weft/linear_cross_entropy.hpp>

#include "reference/compare.hpp"
#include "support/catch.hpp"

namespace weft::test {
namespace {

TEST_CASE("The fused loss has the bits of the separate calls on long rows", "[loss]") {
    struct LongRows {
        std::int64_t size;
        std::int64_t tokens;
        DType dtype;
        bool f32_logits;
        float smoothing;
    };
    // On an H100: one batch; several; all that an SM holds; and more. A block takes 1 to 3 of 300 rows.
    const std::int64_t many = on_gpu() ? 300 : 9;
    const std::vector<LongRows> cases{
        {16384, many, DType::bf16, false, 0},      {16385, 7, DType::f16, false, 0.1F},
        {50257, many, DType::bf16, false, 0},      {128256, 7, DType::bf16, false, 0.1F},
        {151936, many / 2, DType::f16, false, 0},  {8200, many, DType::f16, true, 0},
        {70003, many / 2, DType::bf16, true, 0.1F}};
    constexpr std::int64_t features = 8;
    const Group alone = Group::alone(device());
    Stream stream = device().make_stream();
    for (const LongRows& at : cases) {
        CAPTURE(at.size, at.tokens, to_string(at.dtype), at.f32_logits);
        const Partition vocabulary = Partition::balanced(at.size, 1);
        // The logits' sums are exact, so that every GEMM gives the same.
        const Tensor x = upload(random_integers(at.tokens, features, -2, 2, 1), at.dtype, stream);
        const Tensor weight =
            upload(scaled(random_integers(at.size, features, -127, 127, 2), 1.0 / 128), at.dtype, stream);
        Matrix biases = scaled(random_integers(1, at.size, -8, 8, 3), 0.125);
        Matrix wanted = random_integers(1, at.tokens, 2, static_cast<int>(at.size) - 1, 4);
        wanted(0, 0) = 0;
        wanted(0, 1) = static_cast<double>(at.size - 1);
        wanted(0, 2) = wanted(0, at.tokens - 1) = -100;
        if (at.smoothing == 0) {
            biases(0, 1) = -std::numeric_limits<double>::infinity();
        }
        const Tensor bias = upload_vector(biases, at.dtype, stream);
        const Tensor targets = upload_vector(wanted, DType::i32, stream);
        const Tensor d_losses = upload_vector(random_matrix(1, at.tokens, DType::f32, 5), DType::f32, stream);
        const CrossEntropyOptions loss{.label_smoothing = at.smoothing};

        const Tensor losses({at.tokens}, DType::f32, stream);
        const Tensor logits({at.tokens, at.size}, at.f32_logits ? DType::f32 : at.dtype, stream);
        const Tensor d_logits(logits.shape(), at.dtype, stream);
        gemm(x, weight.transposed(), logits, stream, {.epilogue = LinearEpilogue{.bias = bias}});
        cross_entropy_backward(
            cross_entropy_forward(alone, vocabulary, logits, targets, losses, stream, loss), d_losses,
            d_logits, stream);
        const Matrix expected_losses = download(losses, stream);
        const Tensor expected({at.size, features}, DType::f32, stream);
        gemm(d_logits.transposed(), x, expected, stream);

        const GuardedTensor fused_losses(losses.shape(), DType::f32, stream);
        const GuardedTensor d_weight(weight.shape(), DType::f32, stream);
        linear_cross_entropy(alone, vocabulary, {weight, bias, d_weight}, x, targets, d_losses, fused_losses,
                             {}, stream, {.loss = loss, .f32_logits = at.f32_logits});
        CHECK(matches(fused_losses, expected_losses, exact, stream));
        CHECK(matches(d_weight, download(expected, stream), tolerance(DType::f32), stream));
    }
}

}  // namespace
}  // namespace weft::test

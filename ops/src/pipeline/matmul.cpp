// Matrix products inside the pipelines.

#include "pipeline/matmul.hpp"

#include <utility>

#include "pipeline/operands.hpp"

namespace weft {
namespace detail {
namespace {

GemmProblem make_problem(const ReducedProduct& product, const Reduction& reduction) {
    GemmProblem problem{.a = {product.a},
                        .d = {{reduction.pipeline->buffer()}},
                        .epilogues = {{reduction.epilogue}},
                        .policy = product.policy,
                        .a_scale = product.a_scale,
                        .b_scales = product.b_scales};
    for (const TensorView& tile : product.b) {
        problem.b.push_back({tile});
    }
    return problem;
}

/// Starts on the operands of a public matmul. The working type is that of x, or for an FP8 x that of y.
Operands matmul_operands(const Check& check, const TensorView& x, const TensorView& y) {
    return is_fp8(x.dtype()) ? Operands(check, "y", y) : Operands(check, "x", x);
}

/// Checks weight `j` of `count`, and its scale.
void add_weight(Operands& operands, const TensorView& weight, const Shape& shape, std::size_t j,
                std::size_t count, const PipelineOptions& options) {
    static const TensorView absent;
    const std::vector<TensorView>& scales = options.weight_scales;
    operands.check().that(
        scales.size() == (options.x_scale ? count : 0),
        "there are {} weight_scales for {} weights, but with an FP8 x each needs one, and otherwise none",
        scales.size(), count);
    operands.factor("weight", weight, shape, "a weight's scale", scales.empty() ? absent : scales[j]);
}

}  // namespace

void add_projection(GemmProblem& problem, const TensorView& weight, const TensorView& bias,
                    const TensorView& y) {
    problem.b.resize(1);
    problem.d.resize(1);
    problem.epilogues.resize(1);
    problem.b[0].push_back(weight);
    problem.d[0].push_back(y);
    problem.epilogues[0].emplace_back(LinearEpilogue{.bias = bias});
}

ReducingGemm::ReducingGemm(const Check& check, const Tokens& tokens, const ReducedProduct& product,
                           Stream& stream)
    : reduction_(
          reduce_pipeline(tokens, {product.y, product.addends, product.norm}, product.overlap, stream)),
      gemm_(check, make_problem(product, reduction_), stream, reduction_.pipeline.get()) {}

}  // namespace detail

using detail::Spread;
using detail::Tokens;

void all_gather_matmul(const Group& group, const TensorView& x, const std::vector<TensorView>& weights,
                       const std::vector<TensorView>& ys, Stream& stream, const PipelineOptions& options) {
    const detail::Check check = detail::check_call("all_gather_matmul", group, stream);
    check.that(!weights.empty() && weights.size() == ys.size(),
               "there are {} weights and {} ys, but it needs at least one weight and a y for each",
               weights.size(), ys.size());
    const Tokens tokens = Tokens::of_whole(check, group, Spread::scattered, "y", ys[0], options.total_tokens);
    detail::Operands operands = detail::matmul_operands(check, x, ys[0]);
    const std::int64_t k = operands.weight_shape("weight", weights[0])[0];
    operands.factor("x", x, tokens.own_shape(k), "x_scale", options.x_scale);
    for (std::size_t j = 0; j < weights.size(); ++j) {
        const std::int64_t n = operands.weight_shape("weight", weights[j])[1];
        detail::add_weight(operands, weights[j], {k, n}, j, weights.size(), options);
        operands.output("y", ys[j], tokens.whole_shape(n));
    }

    const auto gather = detail::gather_pipeline(tokens, x.as_matrix(), options.overlap, stream);
    detail::GemmProblem problem{.a = {{gather->buffer()}},
                                .policy = options.policy,
                                .a_scale = options.x_scale,
                                .b_scales = options.weight_scales};
    for (std::size_t j = 0; j < weights.size(); ++j) {
        detail::add_projection(problem, weights[j], {}, ys[j].as_matrix());
    }
    detail::PreparedGemm(check, std::move(problem), stream, gather.get()).run(stream);
    gather->finish(stream);
}

void all_gather_matmul(const Group& group, const TensorView& x, const TensorView& weight, const TensorView& y,
                       Stream& stream, const PipelineOptions& options) {
    all_gather_matmul(group, x, std::vector{weight}, std::vector{y}, stream, options);
}

void matmul_reduce_scatter(const Group& group, const TensorView& x, const TensorView& weight,
                           const TensorView& y, Stream& stream, const PipelineOptions& options) {
    const detail::Check check = detail::check_call("matmul_reduce_scatter", group, stream);
    const Tokens tokens = Tokens::of_whole(check, group, Spread::scattered, "x", x, options.total_tokens);
    detail::Operands operands = detail::matmul_operands(check, x, y);
    const Shape& shape = operands.weight_shape("weight", weight);
    operands.factor("x", x, tokens.whole_shape(shape[0]), "x_scale", options.x_scale);
    detail::add_weight(operands, weight, shape, 0, 1, options);
    operands.output("y", y, tokens.own_shape(shape[1]));

    detail::ReducingGemm product(check, tokens,
                                 {.a = {x.as_matrix()},
                                  .b = {weight},
                                  .y = y.as_matrix(),
                                  .overlap = options.overlap,
                                  .policy = options.policy,
                                  .a_scale = options.x_scale,
                                  .b_scales = options.weight_scales},
                                 stream);
    product.run(stream);
    product.finish(stream);
}

}  // namespace weft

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
                        .policy = product.policy};
    for (const TensorView& tile : product.b) {
        problem.b.push_back({tile});
    }
    return problem;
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
    : reduction_(reduce_pipeline(tokens, product.y, product.addends, product.overlap, stream)),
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
    detail::Operands operands(check, "x", x);
    const std::int64_t k = operands.weight_shape("weight", weights[0])[0];
    operands.input("x", x, tokens.own_shape(k));
    for (std::size_t j = 0; j < weights.size(); ++j) {
        const std::int64_t n = operands.weight_shape("weight", weights[j])[1];
        operands.input("weight", weights[j], {k, n});
        operands.output("y", ys[j], tokens.whole_shape(n));
    }

    const auto gather = detail::gather_pipeline(tokens, x.as_matrix(), options.overlap, stream);
    detail::GemmProblem problem{.a = {{gather->buffer()}}, .policy = options.policy};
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
    detail::Operands operands(check, "x", x);
    const Shape& shape = operands.weight_shape("weight", weight);
    operands.input("weight", weight, shape);
    operands.input("x", x, tokens.whole_shape(shape[0]));
    operands.output("y", y, tokens.own_shape(shape[1]));

    detail::ReducingGemm product(check, tokens,
                                 {.a = {x.as_matrix()},
                                  .b = {weight},
                                  .y = y.as_matrix(),
                                  .overlap = options.overlap,
                                  .policy = options.policy},
                                 stream);
    product.run(stream);
    product.finish(stream);
}

}  // namespace weft

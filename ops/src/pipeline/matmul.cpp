// Matrix products inside the pipelines.

#include "pipeline/matmul.hpp"

#include "gemm/invariant/sliced_plan.hpp"
#include "gemm/validate.hpp"
#include "pipeline/comparison.hpp"
#include "pipeline/operands.hpp"

namespace weft {
namespace detail {
namespace {

/// Starts on the operands of a public matmul. The working type is that of x, or for an FP8 x that of y.
Operands matmul_operands(const Check& check, const Tokens& tokens, const TensorView& x, const TensorView& y) {
    return is_fp8(x.dtype()) ? Operands(check, "y", y, &tokens) : Operands(check, "x", x, &tokens);
}

TokenSplit scattered_by(const PipelineOptions& options) {
    return {Spread::scattered, options.total_tokens, options.token_partition};
}

/// `whole` has all tokens and this rank's features, and `own` the other way round.
void describe_matmul(Comparison& comparison, const TensorView& whole, const TensorView& own,
                     const PipelineOptions& options) {
    comparison.add_options(scattered_by(options));
    comparison.add_options(options.overlap, options.partial_sums, options.policy);
    comparison.all_tokens(whole);
    comparison.own_tokens(own, Spread::scattered);
}

/// Checks weight `j` of `count`, and returns it with its scale.
Operand add_weight(Operands& operands, const TensorView& weight, const Shape& shape, std::size_t j,
                   std::size_t count, const PipelineOptions& options) {
    static const TensorView absent;
    const std::vector<TensorView>& scales = options.weight_scales;
    operands.check().that(
        scales.size() == (options.x_scale ? count : 0),
        "there are {} weight_scales for {} weights, but with an FP8 x each needs one, and otherwise none",
        scales.size(), count);
    const TensorView& scale = scales.empty() ? absent : scales[j];
    operands.factor("weight", weight, shape, "a weight's scale", scale);
    return {weight, scale};
}

}  // namespace

void add_projection(GemmProblem& problem, const Operand& weight, const TensorView& bias,
                    const TensorView& y) {
    problem.b.append(1, weight);
    problem.d.append(1, {y, LinearEpilogue{.bias = bias}});
}

ReducingGemm::ReducingGemm(const Tokens& tokens, const ReducedProduct& product, Stream& stream) {
    const int ranks = tokens.group().size();
    ReduceJob job{.y = product.y,
                  .addends = product.addends,
                  .norm = product.norm,
                  .has_gemm_producer = true,
                  .partial_sums = product.partial_sums,
                  .in_slices = product.policy.invariant && ranks > 1};
    if (!job.in_slices) {
        reduction_ = reduce_pipeline(tokens, job, product.overlap, stream);
    } else if (const Strategy strategy = choose_reduction(tokens, job, product.overlap, stream);
               ranks == slice_count && strategy.overlap != Overlap::off) {
        // A rank is a slice, and these strategies add in the order of the ranks anyway.
        reduction_ = reduce_by(strategy, tokens, job, product.overlap, stream);
    } else {
        job.has_gemm_producer = false;
        sliced_ = std::make_unique<SlicedReduction>(strategy, tokens, job, product.overlap, stream);
        prepare_slices(product, stream);
        return;
    }
    GemmProblem problem{.a = product.a,
                        .b = product.b,
                        .d = Output{reduction_.pipeline->buffer(), reduction_.epilogue},
                        .policy = product.policy};
    if (product.policy.invariant && ranks == 1) {
        problem.cut_into_slices(job.partial_type() == DType::f32);
    }
    gemm_.emplace(problem, stream, reduction_.pipeline.get());
}

void ReducingGemm::prepare_slices(const ReducedProduct& product, Stream& stream) {
    const Operand& a = product.a.front();
    const std::int64_t slices = sliced_->slices();
    slice_gemms_.reserve(sliced_->pieces().size() * static_cast<std::size_t>(slices));
    for (const SlicedReduction::Piece& piece : sliced_->pieces()) {
        for (std::int64_t slice = 0; slice < slices; ++slice) {
            const Range k = split_in_units(a.size(1), slices, slice, slice_unit);
            slice_gemms_.emplace_back(slice_problem(a, product.b.front(), piece.rows, k,
                                                    sliced_->term(piece, slice), product.policy),
                                      stream);
        }
    }
}

void ReducingGemm::run(Stream& stream) {
    if (gemm_) {
        gemm_->run(stream);
        return;
    }
    const auto slices = static_cast<std::size_t>(sliced_->slices());
    sliced_->run(stream, [&](std::size_t piece) {
        for (PreparedGemm& gemm : std::span(slice_gemms_).subspan(piece * slices, slices)) {
            gemm.run(stream);
        }
    });
}

void ReducingGemm::finish(Stream& stream) const {
    if (gemm_) {
        reduction_.pipeline->finish(stream);
    } else {
        sliced_->finish(stream);
    }
}

}  // namespace detail

using detail::Tokens;

void all_gather_matmul(const Group& group, const TensorView& x, const std::vector<TensorView>& weights,
                       const std::vector<TensorView>& ys, Stream& stream, const PipelineOptions& options) {
    constexpr std::string_view operation = "all_gather_matmul";
    const auto describe = [&](detail::Comparison& comparison) {
        comparison.add(fmt::format("{} weights", weights.size()));
        detail::describe_matmul(comparison, ys.empty() ? TensorView() : ys[0], x, options);
        comparison.same_values("x_scale", options.x_scale);
    };
    detail::GemmProblem problem{.policy = options.policy};
    const Tokens tokens = detail::validate_call(operation, group, stream, describe, [&] {
        const detail::Check check = detail::check_call(operation, group, stream);
        check.that(!weights.empty() && weights.size() == ys.size(),
                   "there are {} weights and {} ys, but it needs at least one weight and a y for each",
                   weights.size(), ys.size());
        Tokens found = Tokens::of_whole(check, group, detail::scattered_by(options), "y", ys[0]);
        detail::Operands operands = detail::matmul_operands(check, found, x, ys[0]);
        const std::int64_t k = operands.weight_shape("weight", weights[0])[0];
        operands.factor("x", x, found.own_shape(k), "x_scale", options.x_scale);
        validate_policy(check, options.policy);
        validate_invariance(check, options.policy, x.dtype(), stream.device());
        for (std::size_t j = 0; j < weights.size(); ++j) {
            const std::int64_t n = operands.weight_shape("weight", weights[j])[1];
            const detail::Operand weight =
                detail::add_weight(operands, weights[j], {k, n}, j, weights.size(), options);
            operands.output("y", ys[j], found.whole_shape(n));
            detail::add_projection(problem, weight, {}, ys[j].as_matrix());
        }
        return found;
    });

    const auto gather = detail::gather_pipeline(tokens, x.as_matrix(), options.overlap, stream);
    problem.a = detail::Operand(gather->buffer(), options.x_scale);
    detail::PreparedGemm(problem, stream, gather.get()).run(stream);
    gather->finish(stream);
}

void all_gather_matmul(const Group& group, const TensorView& x, const TensorView& weight, const TensorView& y,
                       Stream& stream, const PipelineOptions& options) {
    all_gather_matmul(group, x, std::vector{weight}, std::vector{y}, stream, options);
}

void matmul_reduce_scatter(const Group& group, const TensorView& x, const TensorView& weight,
                           const TensorView& y, Stream& stream, const PipelineOptions& options) {
    constexpr std::string_view operation = "matmul_reduce_scatter";
    const auto describe = [&](detail::Comparison& comparison) {
        detail::describe_matmul(comparison, x, y, options);
    };
    detail::Operand b;
    const Tokens tokens = detail::validate_call(operation, group, stream, describe, [&] {
        const detail::Check check = detail::check_call(operation, group, stream);
        Tokens found = Tokens::of_whole(check, group, detail::scattered_by(options), "x", x);
        detail::Operands operands = detail::matmul_operands(check, found, x, y);
        const Shape& shape = operands.weight_shape("weight", weight);
        operands.factor("x", x, found.whole_shape(shape[0]), "x_scale", options.x_scale);
        b = detail::add_weight(operands, weight, shape, 0, 1, options);
        validate_policy(check, options.policy);
        check.that(
            !options.policy.invariant,
            "policy.invariant is set, but this call does not know the whole k: use row_linear_forward");
        operands.output("y", y, found.own_shape(shape[1]));
        return found;
    });

    detail::ReducingGemm product(tokens,
                                 {.a = detail::Operand(x.as_matrix(), options.x_scale),
                                  .b = b,
                                  .y = y.as_matrix(),
                                  .overlap = options.overlap,
                                  .policy = options.policy,
                                  .partial_sums = options.partial_sums},
                                 stream);
    product.run(stream);
    product.finish(stream);
}

}  // namespace weft

// The public pipelines, in their schedule form and with callbacks.

#include <weft/trace_scope.hpp>

#include "gemm/prepared_gemm.hpp"
#include "pipeline/operands.hpp"
#include "pipeline/pipelines.hpp"

namespace weft {
namespace {

using detail::Check;
using detail::Spread;
using detail::Tokens;
using Pipelines = std::vector<std::unique_ptr<Pipeline>>;

/// The tensors of a call as matrices, with the tokens and the strategy that they share.
struct Batch {
    Tokens tokens;
    std::vector<TensorView> matrices;
    detail::OverlapRequest overlap;
};

Batch make_batch(const Check& check, const Group& group, Spread spread, std::string_view name,
                 const std::vector<TensorView>& views, const PipelineOptions& options) {
    check.that(!views.empty(), "no {} was given", name);
    const Tokens tokens = Tokens::of_own(check, group, spread, name, views[0], options.total_tokens);
    detail::OverlapRequest request(options.overlap);
    for (const TensorView& view : views) {
        check.input(name, view);
        check.that(view.axes() == views[0].axes() && view.shape() == tokens.own_shape(view.size(-1)),
                   "one {} is {} and another {}, but they must hold the same tokens", name, views[0], view);
        request.row_bytes += detail::row_bytes_of(view);
    }
    return {tokens, detail::as_matrices(views), request};
}

Pipelines make_gathers(const Group& group, const std::vector<TensorView>& xs, Stream& stream,
                       const PipelineOptions& options) {
    const Check check = detail::check_call("gather pipeline", group, stream);
    const Batch batch = make_batch(check, group, Spread::scattered, "x", xs, options);
    Pipelines pipelines;
    for (const TensorView& x : batch.matrices) {
        pipelines.push_back(detail::gather_pipeline(batch.tokens, x, batch.overlap, stream));
    }
    return pipelines;
}

Pipelines make_reductions(const Group& group, Spread spread, const std::vector<TensorView>& ys,
                          Stream& stream, const PipelineOptions& options) {
    const Check check = detail::check_call("reduce pipeline", group, stream);
    const Batch batch = make_batch(check, group, spread, "y", ys, options);
    Pipelines pipelines;
    for (std::size_t j = 0; j < ys.size(); ++j) {
        check.output("y", ys[j]);
        check.compute_type("y", ys[j]);
        for (std::size_t earlier = 0; earlier < j; ++earlier) {
            check.apart("one y", ys[earlier], "another", ys[j]);
        }
        pipelines.push_back(
            detail::reduce_pipeline(batch.tokens, {batch.matrices[j]}, batch.overlap, stream).pipeline);
    }
    return pipelines;
}

/// Runs pipelines that have the same steps side by side.
void run(const Pipelines& pipelines, const PipelineCallback& callback, Stream& stream) {
    Check("pipeline", stream.device()).that(callback != nullptr, "the callback is empty");
    const detail::TuningPause pause(stream.device());
    for (const auto& pipeline : pipelines) {
        pipeline->start(stream);
    }
    const std::span<const Range> steps = pipelines.front()->steps();
    for (std::size_t index = 0; index < steps.size(); ++index) {
        PipelineStep step{.rows = steps[index], .stream = stream};
        for (const auto& pipeline : pipelines) {
            pipeline->acquire(index, stream);
            step.views.push_back(pipeline->buffer().rows(step.rows));
        }
        if (!step.rows.empty()) {
            const TraceScope scope("callback", stream);
            callback(step);
        }
        for (const auto& pipeline : pipelines) {
            pipeline->release(index, stream);
        }
    }
    for (const auto& pipeline : pipelines) {
        pipeline->finish(stream);
    }
}

}  // namespace

void all_gather_and_compute(const Group& group, const std::vector<TensorView>& xs,
                            const PipelineCallback& consume, Stream& stream, const PipelineOptions& options) {
    run(make_gathers(group, xs, stream, options), consume, stream);
}

void compute_and_reduce_scatter(const Group& group, const PipelineCallback& produce,
                                const std::vector<TensorView>& ys, Stream& stream,
                                const PipelineOptions& options) {
    run(make_reductions(group, Spread::scattered, ys, stream, options), produce, stream);
}

void compute_and_all_reduce(const Group& group, const PipelineCallback& produce,
                            const std::vector<TensorView>& ys, Stream& stream,
                            const PipelineOptions& options) {
    run(make_reductions(group, Spread::replicated, ys, stream, options), produce, stream);
}

std::unique_ptr<Pipeline> make_gather_pipeline(const Group& group, const TensorView& x, Stream& stream,
                                               const PipelineOptions& options) {
    return std::move(make_gathers(group, {x}, stream, options).front());
}

std::unique_ptr<Pipeline> make_reduce_scatter_pipeline(const Group& group, const TensorView& y,
                                                       Stream& stream, const PipelineOptions& options) {
    return std::move(make_reductions(group, Spread::scattered, {y}, stream, options).front());
}

std::unique_ptr<Pipeline> make_all_reduce_pipeline(const Group& group, const TensorView& y, Stream& stream,
                                                   const PipelineOptions& options) {
    return std::move(make_reductions(group, Spread::replicated, {y}, stream, options).front());
}

}  // namespace weft

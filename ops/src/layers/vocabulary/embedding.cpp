// Each rank looks up the ids that it holds, and gives zeros for the rest, so the sum over the ranks is exact.

#include <array>
#include <utility>

#include <weft/fill.hpp>
#include <weft/trace_scope.hpp>
#include <weft/vocabulary.hpp>

#include "layers/common/layer_state.hpp"
#include "layers/norm/calls.hpp"
#include "layers/vocabulary/operands.hpp"
#include "pipeline/pipelines.hpp"
#include "sum.hpp"

namespace weft {
namespace detail {
namespace {

constexpr LayerKind embedding_kind{"embedding forward", "embedding backward"};

/// The tokens of `ids`, which have no axis of features.
Tokens tokens_of_ids(const Check& check, const Group& group, const TensorView& ids,
                     const ForwardOptions& options) {
    return Tokens::of_whole(check, group, split_of(options), "ids",
                            ids.reshaped(with_last_axis(ids.shape(), 1)));
}

/// Turns -0 into 0, as the zeros of other ranks do.
void add_zero(const TensorView& rows, Stream& stream) {
    const Tensor zero({rows.size(1)}, rows.dtype(), stream);
    fill(zero, 0, stream);
    sum_in_order(std::array{rows, zero.broadcast_to(rows.shape())}, rows, stream);
}

Partition ids_by_rank(const Group& group, const EmbeddingOptions& options) {
    return split_vocabulary(
        Check("ParallelEmbedding", group.device()), group, "vocabulary_size", options.vocabulary_size,
        {.multiple_of = options.multiple_of, .whole_slices = options.parameters.whole_slices});
}

std::unique_ptr<LayerState> make_state(const Group& group, const EmbeddingOptions& options) {
    const Check check("ParallelEmbedding", group.device());
    check.that(options.features > 0, "features is {}, but must be positive", options.features);
    const Range ids = ids_by_rank(group, options).range(group.rank());
    const LinearSpec spec = column_spec("", {options.vocabulary_size, options.features}, ids, false);
    const auto describe = [options](Comparison& comparison) {
        comparison.option("vocabulary_size", options.vocabulary_size);
        comparison.option("features", options.features);
        comparison.option("multiple_of", options.multiple_of);
    };
    return std::make_unique<LayerState>(check, embedding_kind, group, options.dtype,
                                        std::vector<LinearBlock>{{spec}}, options.parameters, describe);
}

}  // namespace
}  // namespace detail

Saved embedding_forward(const Group& group, const Partition& vocabulary, const TensorView& ids,
                        const TensorView& weight, const TensorView& y, Stream& stream,
                        const ForwardOptions& options) {
    using namespace detail;
    const TraceScope scope(embedding_kind.forward, stream);
    const auto describe = [&](Comparison& comparison) {
        describe_forward(comparison, options);
        describe_linear(comparison, Pass::forward, Parallel::column, "", {.weight = weight});
        describe_ids(comparison, vocabulary, "ids", ids);
        comparison.own_tokens(y, spread_of(options));
    };
    TensorView flat_ids;
    const Tokens tokens = validate_call(embedding_kind.forward, group, stream, describe, [&] {
        const Check check = check_forward(embedding_kind, group, stream, options);
        check.that(!options.residual, "an embedding takes no residual");
        const Range own = own_ids(check, group, vocabulary);
        flat_ids = id_vector(check, "ids", ids);
        Tokens found = tokens_of_ids(check, group, ids, options);
        const auto [working, name] = working_output(y, options);
        Operands operands(check, name, working, &found);
        const std::int64_t features = operands.weight_shape("weight", weight)[1];
        operands.parameter("weight", weight, {own.size(), features});
        check_output(operands, y, found.own_shape(features), options);
        check.apart("ids", ids, "y", y);
        check_fused_norm(operands, group, y, options, stream);
        check.apart("ids", ids, "normed", fused_norm(options).normed);
        return found;
    });

    const ReduceJob job{.y = y.as_matrix(), .norm = fused_norm(options)};
    const TokenIds lookups = token_ids(group, vocabulary, flat_ids, stream);
    const auto sum = reduce_pipeline(tokens, job, hidden_if(true, options.overlap), stream).pipeline;
    sum->start(stream);
    for (std::size_t step = 0; step < sum->steps().size(); ++step) {
        const Range rows = sum->steps()[step];
        sum->acquire(step, stream);
        if (!rows.empty() && y.size(-1) > 0) {
            vocabulary_kernels(stream).look_up(lookups, rows.begin, weight, sum->buffer().rows(rows), stream);
            if (options.policy.invariant && group.size() == 1) {
                add_zero(sum->buffer(), stream);
            }
        }
        sum->release(step, stream);
    }
    sum->finish(stream);
    return with_fused_norm(save(embedding_kind, tokens, ids, options), y, options);
}

void embedding_backward(Saved&& saved, const Partition& vocabulary, const TensorView& dy,
                        const TensorView& weight_gradient, Stream& stream, const BackwardOptions& options) {
    using namespace detail;
    const TraceScope scope(embedding_kind.backward, stream);
    const SavedState& state = state_of(saved, embedding_kind, stream);
    const Group& group = state.tokens.group();
    const TensorView ids = options.x ? options.x : state.x;
    const Overlap overlap = options.overlap.value_or(state.overlap);
    const auto describe = [&](Comparison& comparison) {
        comparison.option("accumulate", options.accumulate);
        comparison.add_options(overlap, options.partial_sums.value_or(state.partial_sums),
                               options.policy.value_or(state.policy));
        describe_linear(comparison, Pass::backward, Parallel::column, "",
                        {.weight_gradient = weight_gradient});
        describe_ids(comparison, vocabulary, "ids", ids);
        describe_tokens(comparison, "dy", dy, state.tokens.spread());
    };
    const TensorView flat_ids = validate_call(embedding_kind.backward, group, stream, describe, [&] {
        const Check check = check_call(embedding_kind.backward, group, stream);
        check.that(!options.residual_gradient, "an embedding takes no residual_gradient");
        const Range own = own_ids(check, group, vocabulary);
        const TensorView flat = id_vector(check, "ids", ids);
        check.shape("ids", ids, state.x.shape());
        if (weight_gradient) {
            Operands operands(check, "dy", dy, &state.tokens);
            const std::int64_t features = operands.weight_shape("weight_gradient", weight_gradient)[1];
            operands.input("dy", dy, state.tokens.own_shape(features));
            operands.gradient("weight_gradient", weight_gradient, {own.size(), features});
            check.apart("ids", ids, "weight_gradient", weight_gradient);
        }
        return flat;
    });
    if (!weight_gradient) {
        saved = {};
        return;
    }

    const TokenIds lookups = token_ids(group, vocabulary, flat_ids, stream);
    const auto gather = gather_pipeline(state.tokens, dy.as_matrix(), hidden_if(true, overlap), stream);

    const Saved consumed = consume(saved, stream);
    gather->start(stream);
    if (!options.accumulate) {
        fill(weight_gradient, 0, stream);
    }
    gather->finish(stream);
    if (ids.element_count() > 0 && weight_gradient.element_count() > 0) {
        vocabulary_kernels(stream).add_by_id(lookups, gather->buffer(), weight_gradient, stream);
    }
}

ParallelEmbedding::ParallelEmbedding(const Group& group, const EmbeddingOptions& options)
    : Layer(detail::make_state(group, options)),
      options_(options),
      vocabulary_(detail::ids_by_rank(group, options)) {}

Saved ParallelEmbedding::forward(const TensorView& ids, const TensorView& y, Stream& stream,
                                 const ForwardOptions& options) {
    const auto [working, name] = detail::working_output(y, options);
    state().begin_forward(working, stream, name);
    return state().adopt(
        embedding_forward(group(), vocabulary_, ids, state().linears().front().weight, y, stream, options));
}

void ParallelEmbedding::backward(Saved&& saved, const TensorView& dy, Stream& stream,
                                 const BackwardOptions& options) {
    state().begin_backward(saved, stream);
    embedding_backward(std::move(saved), vocabulary_, dy, state().linears().front().weight_gradient, stream,
                       options);
}

}  // namespace weft

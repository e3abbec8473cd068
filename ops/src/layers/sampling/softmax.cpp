// Log-sum-exp and log-probabilities. One all-reduce finds each token's largest logit, and a second sums the
// exponentials as integers.

#include <weft/sampling.hpp>
#include <weft/trace_scope.hpp>

#include "layers/sampling/sharded_logits.hpp"
#include "pipeline/operands.hpp"

namespace weft {
namespace detail {
namespace {

/// A call's validated tensors.
struct SoftmaxCall {
    ShardedLogits logits;
    TensorView temperatures;  ///< Broadcast to the tokens.
    TensorView results;       ///< A column.
    TensorView ids{};         ///< A vector, for log-probabilities.
};

void describe_softmax(Comparison& comparison, const Partition& vocabulary, const TensorView& logits,
                      const SoftmaxOptions& options) {
    describe_logits(comparison, vocabulary, logits, options.unpadded_size);
    comparison.option("temperature", options.temperature);
    comparison.same_values("temperatures", options.temperatures);
}

SoftmaxCall check_softmax(const Check& check, const Group& group, const Partition& vocabulary,
                          const TensorView& logits, const Shape& tokens, const TensorView& results,
                          const SoftmaxOptions& options) {
    check_temperature(check, options.temperature);
    const SoftmaxCall call{
        {check, group, vocabulary, logits, tokens, options.unpadded_size},
        options.temperatures ? for_each_token(check, "temperatures", options.temperatures, DType::f32, tokens)
                             : TensorView(),
        result_column(check, "results", results, results.shape())};
    check_apart(check, {{"logits", logits}, {"temperatures", options.temperatures}}, {{"results", results}});
    return call;
}

void run_softmax(const Group& group, const SoftmaxCall& call, float temperature, Stream& stream) {
    SamplingWork work(group, stream);
    const ShardedLogits& logits = call.logits;
    const std::int64_t tokens = logits.tokens();
    Tallies tallies{logits.distributions(work.per_token(temperature, call.temperatures)),
                    work.lists(1, tokens, 1)};
    const TensorView largest = work.view_of(tallies.rising).reshaped({tokens});
    if (tokens > 0) {
        vocabulary_kernels(stream).best_keys(logits.matrix, logits.own.begin, /*negated=*/false, largest,
                                             stream);
    }
    group.all_reduce(largest, largest, stream, {.op = ReduceOp::max});

    const std::int64_t tally_words = words_for<Tally>(tokens * (1 + Tallies::extra));
    const std::int64_t id_count = call.ids.element_count();
    const TensorView sums = work.zeros(tally_words + id_count, DType::i64);
    tallies.sums = static_cast<Tally*>(sums.data());
    work.run(TallyIds{logits.keys(), tallies});
    if (!call.ids) {
        work.sum_over_ranks(sums);
        work.run(WriteLogSums{tallies, MatrixRef(call.results)});
        return;
    }
    const PickedLogits picked{IdsRef(call.ids), id_count, tokens > 0 ? id_count / tokens : 0,
                              static_cast<std::int64_t*>(sums.data()) + tally_words};
    work.run(PickLogits{MatrixRef(logits.matrix), logits.own, picked});
    work.sum_over_ranks(sums);
    work.run(WriteLogProbabilities{tallies, picked, MatrixRef(call.results)});
}

}  // namespace
}  // namespace detail

void log_sum_exp(const Group& group, const Partition& vocabulary, const TensorView& logits,
                 const TensorView& results, Stream& stream, const SoftmaxOptions& options) {
    using namespace detail;
    constexpr std::string_view name = "log_sum_exp";
    const TraceScope scope(name, stream);
    const auto describe = [&](Comparison& comparison) {
        describe_softmax(comparison, vocabulary, logits, options);
    };
    const SoftmaxCall call = validate_call(name, group, stream, describe, [&] {
        const Check check = check_call(name, group, stream);
        check.input("logits", logits);
        check.that(logits.axes() >= 2, "logits is {}, but needs an axis of tokens before its ids", logits);
        const Shape tokens = without_last_axis(logits.shape());
        check.output("results", results);
        check.shape("results", results, tokens);
        return check_softmax(check, group, vocabulary, logits, tokens, results, options);
    });
    run_softmax(group, call, options.temperature, stream);
}

void log_probabilities(const Group& group, const Partition& vocabulary, const TensorView& logits,
                       const TensorView& ids, const TensorView& results, Stream& stream,
                       const SoftmaxOptions& options) {
    using namespace detail;
    constexpr std::string_view name = "log_probabilities";
    const TraceScope scope(name, stream);
    const auto describe = [&](Comparison& comparison) {
        describe_softmax(comparison, vocabulary, logits, options);
        comparison.same_values("ids", ids, "every rank must pass those of all tokens");
    };
    const SoftmaxCall call = validate_call(name, group, stream, describe, [&] {
        const Check check = check_call(name, group, stream);
        const TensorView flat_ids = id_vector(check, "ids", ids);
        check.output("results", results);
        check.shape("results", results, ids.shape());
        check.apart("ids", ids, "results", results);
        const bool has_several = ids.axes() > 1 && ids.axes() == logits.axes();
        SoftmaxCall found =
            check_softmax(check, group, vocabulary, logits,
                          has_several ? without_last_axis(ids.shape()) : ids.shape(), results, options);
        found.ids = flat_ids;
        return found;
    });
    run_softmax(group, call, options.temperature, stream);
}

}  // namespace weft

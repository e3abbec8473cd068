// Cross-entropy and argmax. Each reads this rank's logits once, and makes one small collective call.

#include <weft/trace_scope.hpp>
#include <weft/vocabulary.hpp>

#include "kernels/vocabulary/arithmetic.hpp"
#include "layers/common/calls.hpp"
#include "layers/vocabulary/operands.hpp"

namespace weft {
namespace detail {
namespace {

struct SavedLoss {
    void set_stream(Stream& stream) { softmaxes.set_stream(stream); }

    LossRows rows;
    TensorView targets;
    Tensor softmaxes;
};

constexpr LayerKind loss_kind{"cross-entropy forward", "cross-entropy backward"};

}  // namespace
}  // namespace detail

Saved cross_entropy_forward(const Group& group, const Partition& vocabulary, const TensorView& logits,
                            const TensorView& targets, const TensorView& losses, Stream& stream,
                            const CrossEntropyOptions& options) {
    using namespace detail;
    const TraceScope scope(loss_kind.forward, stream);
    const auto describe = [&](Comparison& comparison) {
        comparison.option("ignore_index", options.ignore_index);
        comparison.option("label_smoothing", options.label_smoothing);
        comparison.option("invariant", options.invariant);
        describe_ids(comparison, vocabulary, "targets", targets);
        comparison.all_tokens(logits);
    };
    const std::int64_t count = targets.element_count();
    TensorView flat_targets;
    TensorView column;
    const Tokens tokens = validate_call(loss_kind.forward, group, stream, describe, [&] {
        const Check check = check_call(loss_kind.forward, group, stream);
        check_smoothing(check, options.label_smoothing);
        flat_targets = id_vector(check, "targets", targets);
        check_logits(check, logits, targets.shape(), own_ids(check, group, vocabulary));
        column = result_column(check, "losses", losses, targets.shape());
        check.apart("logits", logits, "losses", losses);
        check.apart("targets", targets, "losses", losses);
        return Tokens::of_whole(check, group, {Spread::replicated}, "logits", logits);
    });

    const Tensor summaries = room_for<LogitSummary>(group.size() * count, stream);
    Tensor softmaxes = room_for<Softmax>(count, stream);
    LossRows rows{.targets = target_ids(group, vocabulary, flat_targets, options.ignore_index, stream),
                  .smoothing = options.label_smoothing,
                  .tokens = count,
                  .rank = group.rank(),
                  .ranks = group.size(),
                  .softmaxes = static_cast<Softmax*>(softmaxes.data()),
                  .summaries = static_cast<LogitSummary*>(summaries.data())};
    if (options.invariant) {
        compute_invariant_losses(group, rows, logits.as_matrix(), column, stream);
    } else {
        compute_losses(group, rows, logits.as_matrix(), summaries, column, stream);
    }
    rows.summaries = nullptr;

    return save(loss_kind, tokens, logits, {}, SavedLoss{rows, targets, std::move(softmaxes)});
}

void cross_entropy_backward(Saved&& saved, const TensorView& d_losses, const TensorView& d_logits,
                            Stream& stream) {
    using namespace detail;
    const TraceScope scope(loss_kind.backward, stream);
    const SavedState& state = state_of(saved, loss_kind, stream);
    const Group& group = state.tokens.group();
    const TensorView& logits = state.x;
    const auto& loss = kept_in<SavedLoss>(state);
    const Check check = check_call(loss_kind.backward, group, stream);
    const TensorView weights = for_each_token(check, "d_losses", d_losses, DType::f32, loss.targets.shape());
    // A 16-bit head that gave f32 logits takes their gradient in its own type.
    const bool narrows = logits.dtype() == DType::f32 && d_logits && d_logits.dtype() != DType::f32;
    Operands operands(check, narrows ? "d_logits" : "logits", narrows ? d_logits : logits);
    operands.output("d_logits", d_logits, logits.shape());
    if (narrows) {
        check.apart("logits", logits, "d_logits", d_logits);
    } else {
        operands.input("logits", logits, logits.shape(), d_logits);
    }
    check.apart("d_losses", d_losses, "d_logits", d_logits);
    check.apart("targets", loss.targets, "d_logits", d_logits);
    compare_later(loss_kind.backward, group, stream,
                  [&](Comparison& comparison) { comparison.same_values("d_losses", d_losses); });

    Tensor room;
    const TensorView column = as_column(weights, room, stream);
    const Saved consumed = consume(saved, stream);
    if (logits.element_count() > 0) {
        vocabulary_kernels(stream).logit_gradients(loss.rows, logits.as_matrix(), column,
                                                   d_logits.as_matrix(), stream);
    }
}

void argmax(const Group& group, const Partition& vocabulary, const TensorView& logits, const TensorView& ids,
            Stream& stream) {
    using namespace detail;
    const auto describe = [&](Comparison& comparison) {
        describe_ids(comparison, vocabulary, "ids", {});
        comparison.all_tokens(logits);
    };
    Range own;
    const TensorView flat_ids = validate_call("argmax", group, stream, describe, [&] {
        const Check check = check_call("argmax", group, stream);
        own = own_ids(check, group, vocabulary);
        const TensorView flat = id_vector(check, "ids", ids);
        check.output("ids", ids);
        check_logits(check, logits, ids.shape(), own);
        check.apart("logits", logits, "ids", ids);
        return flat;
    });
    const Tensor keys(flat_ids.shape(), DType::i64, stream);
    if (ids.element_count() == 0) {
        return group.all_reduce(keys, keys, stream, {.op = ReduceOp::max});  // Another rank may have tokens.
    }

    const VocabularyKernels& kernels = vocabulary_kernels(stream);
    kernels.best_keys(logits.as_matrix(), own.begin, /*negated=*/false, keys, stream);
    group.all_reduce(keys, keys, stream, {.op = ReduceOp::max});
    kernels.ids_of_keys(keys, flat_ids, stream);
}

}  // namespace weft

// Losses with the arithmetic of log_probabilities(). One all-reduce finds each token's largest and smallest
// logits, and a second sums integers.

#include <algorithm>

#include <weft/fill.hpp>

#include "kernels/sampling/kernels.hpp"
#include "layers/vocabulary/operands.hpp"

namespace weft::detail {

void compute_invariant_losses(const Group& group, const LossRows& rows, const TensorView& logits,
                              const TensorView& losses, Stream& stream) {
    const SamplingKernels& kernels = SamplingKernels::of(stream.device());
    const std::int64_t tokens = rows.tokens;
    const Range own = rows.targets.own;
    const bool smooths = rows.smoothing > 0;

    const Tensor keys({(smooths ? 2 : 1) * tokens}, DType::i64, stream);
    for (std::int64_t first = 0; first < keys.size(0); first += tokens) {
        vocabulary_kernels(stream).best_keys(logits, own.begin, /*negated=*/first > 0,
                                             keys.rows({first, first + tokens}), stream);
    }
    group.all_reduce(keys, keys, stream, {.op = ReduceOp::max});

    // The targets' logits, the distances, and then the tallies.
    constexpr std::int64_t tally_words =
        (1 + Tallies::extra) * std::int64_t{sizeof(Tally) / sizeof(std::int64_t)};
    const Tensor sums({(2 + tally_words) * tokens}, DType::i64, stream);
    fill(sums, 0, stream);
    auto* const largest = static_cast<std::int64_t*>(keys.data());
    auto* const words = static_cast<std::int64_t*>(sums.data());
    const Distances distances{largest + tokens, words + tokens};
    const Tallies tallies{Distributions::over(rows.targets.vocabulary_size, {1}),
                          {largest, 1, tokens, 1},
                          static_cast<Tally*>(sums.rows({2 * tokens, sums.size(0)}).data())};

    const KeySource source(logits, own.begin, std::max<std::int64_t>(own.size(), 1));
    kernels.run(TallyIds{source, tallies}, stream);
    kernels.run(PickLogits{MatrixRef(logits), own, {rows.targets.ids, tokens, 1, words}}, stream);
    if (smooths) {
        kernels.run(SumDistances{source, tallies, distances}, stream);
    }
    group.all_reduce(sums, sums, stream);
    kernels.run(WriteLosses{rows, tallies, words, distances, MatrixRef(losses)}, stream);
}

}  // namespace weft::detail

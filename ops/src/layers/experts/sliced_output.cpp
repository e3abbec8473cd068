#include "layers/experts/sliced_output.hpp"

#include "layers/common/invariant/rules.hpp"

namespace weft::detail {
namespace {

SlicedReduction reduction_in_slices(const Tokens& tokens, ReduceJob job, const OverlapRequest& request,
                                    Stream& stream) {
    job.in_slices = true;
    return {choose_reduction(tokens, job, request, stream), tokens, job, request, stream};
}

}  // namespace

void check_sliced_experts(const Check& check, const Group& group, const MoeTensors& tensors) {
    if (tensors.split == ExpertSplit::hidden) {
        check_sliced(check, group, tensors.experts.down, {.weight = "down.weight"});
    } else if (!tensors.whole_slices) {
        const std::int64_t experts = tensors.routing.experts;
        check.that(expert_partition(group, experts, false) == expert_partition(group, experts, true),
                   "policy.invariant is set, but {} ranks do not hold whole slices of the {} experts. Set "
                   "parameters.whole_slices on the layer, or whole_slices in your own MoeTensors",
                   group.size(), experts);
    }
    if (tensors.shared.down.weight) {
        check_sliced(check, group, tensors.shared.down, {.weight = "shared.down.weight"});
    }
}

SlicedOutput::SlicedOutput(const Tokens& tokens, const ReduceJob& job, const OverlapRequest& request,
                           ExpertSplit split, Stream& stream)
    : reduction_(reduction_in_slices(tokens, job, request, stream)), split_(split) {}

TensorView SlicedOutput::rows_of_slice(const Routes& routes, Range tokens, std::int64_t slice,
                                       const TensorView& room, Stream& stream) const {
    const TensorView rows = routes.slot_rows().rows(tokens);
    if (split_ == ExpertSplit::hidden || reduction_.slices() == 1) {
        return rows;
    }
    const Range held = routes.sizes().experts;
    const Range part = split_in_units(held.size(), reduction_.slices(), slice, 1);
    RoutingKernels::of(stream.device())
        .run(SelectRows{.tokens = tokens.size(),
                        .top_k = routes.rule().top_k,
                        .ids = Slots(routes.ids().rows(tokens)),
                        .rows = Slots(rows),
                        .experts = {held.begin + part.begin, held.begin + part.end},
                        .selected = Slots(room)},
             stream);
    return room;
}

void SlicedOutput::run(const ExpertBanks& banks, const Routes& routes, Stream& stream) {
    const std::int64_t slices = reduction_.slices();
    reduction_.run(stream, [&](std::size_t index) {
        const SlicedReduction::Piece& piece = reduction_.pieces()[index];
        const Range tokens = piece.rows;
        const Tensor room({tokens.size(), routes.rule().top_k}, DType::i32, stream);
        if (split_ == ExpertSplit::experts) {
            banks.routed.contract(tokens, stream);
        }
        for (std::int64_t slice = 0; slice < slices; ++slice) {
            if (split_ == ExpertSplit::hidden) {
                banks.routed.contract(tokens, stream, slices, slice);
            }
            if (banks.shared) {
                banks.shared->contract(tokens, stream, slices, slice);
            }
            const CombineRows combine{
                .tokens = {0, tokens.size()},
                .width = routes.sizes().features,
                .top_k = routes.rule().top_k,
                .rows = Slots(rows_of_slice(routes, tokens, slice, room, stream)),
                .routed = MatrixRef(banks.routed.results()),
                .weights = MatrixRef(routes.weights().rows(tokens)),
                .shared = banks.shared ? MatrixRef(banks.shared->results().rows(tokens)) : MatrixRef(),
                .shared_weights = MatrixRef(routes.shared_weights().rows(tokens)),
                .sums = MatrixRef(reduction_.term(piece, slice))};
            RoutingKernels::of(stream.device()).run(combine, stream);
        }
    });
    reduction_.finish(stream);
}

}  // namespace weft::detail

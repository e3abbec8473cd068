// Compute, then reduce: scattered, or to all.

#include "pipeline/reduce.hpp"

#include <utility>

#include "pipeline/peer_pipelines.hpp"
#include "sum.hpp"

namespace weft::detail {

Tensor make_terms(const Tokens& tokens, const TensorView& y, Stream& stream) {
    return {{tokens.total(), y.size(1)}, y.dtype(), stream};
}

void sum_with_addends(std::vector<TensorView> terms, const LinearEpilogue& addends, const TensorView& y,
                      Stream& stream) {
    terms.push_back(addends.bias.broadcast_to(y.shape()));
    terms.push_back(addends.residual);
    sum_in_order(terms, y, stream);
}

namespace {

/// One collective straight into y. With a residual it is in place, and a last pass adds `addends`.
class CollectiveReduce final : public Reduce {
public:
    template <class Storage>
    CollectiveReduce(const Tokens& tokens, Storage buffer, const TensorView& y, const LinearEpilogue& addends)
        : Reduce(tokens, std::move(buffer)), y_(y), addends_(addends) {}

private:
    TensorView sums() const {
        if (!addends_.residual) {
            return y_;
        }
        return is_scattered() ? buffer().rows(tokens().block()) : buffer();
    }

    void send(std::size_t /*step*/, Stream& stream) override {
        const Group& group = tokens().group();
        pending_ = is_scattered() ? group.reduce_scatter_async(buffer(), sums(), stream,
                                                               {.partition = tokens().partition()})
                                  : group.all_reduce_async(buffer(), sums(), stream);
    }

    void collect(Stream& stream) override {
        pending_.wait(stream);
        if (addends_.residual) {
            sum_with_addends({sums()}, addends_, y_, stream);
        }
    }

    TensorView y_;
    LinearEpilogue addends_;
    Pending pending_;
};

/// Step s computes the rows of the rank s + 1 ahead and sends them there, while this rank's rows come in from
/// as far behind. Its own rows are last, to cover the last transfer. To reduce to all, the ranks then gather
/// their sums.
class RingReduce final : public Reduce {
public:
    RingReduce(const Tokens& tokens, const TensorView& y, const LinearEpilogue& addends, Stream& stream)
        : Reduce(tokens, make_terms(tokens, y, stream)),
          y_(y),
          addends_(addends),
          inbox_({(tokens.group().size() - 1) * tokens.block().size(), y.size(1)}, y.dtype(), stream) {
        step_through_ranks(tokens, 1, 1);
    }

private:
    /// What `rank` adds to this rank's rows.
    TensorView term_of(int rank) const {
        const int own_rank = tokens().group().rank();
        const Range block = tokens().block();
        if (rank == own_rank) {
            return buffer().rows(block);
        }
        const std::int64_t slot = rank < own_rank ? rank : rank - 1;
        return inbox_.rows({slot * block.size(), (slot + 1) * block.size()});
    }

    void send(std::size_t step, Stream& stream) override {
        const Group& group = tokens().group();
        const int distance = static_cast<int>(step) + 1;
        if (distance < group.size()) {
            const int from = tokens().neighbour(-distance);
            transfers_.push_back(group.send_receive_async(
                buffer().rows(steps()[step]), tokens().neighbour(distance), term_of(from), from, stream));
        } else if (!is_scattered()) {
            // Now rather than in collect(), so that the gather runs beside whatever comes between.
            const Range block = tokens().block();
            sum({.bias = addends_.bias, .residual = addends_.residual.rows(block)}, y_.rows(block), stream);
            transfers_.push_back(
                group.all_gather_async(y_.rows(block), y_, stream, {.partition = tokens().partition()}));
        }
    }

    void collect(Stream& stream) override {
        if (is_scattered()) {
            sum(addends_, y_, stream);
        } else {
            wait_for_transfers(stream);
        }
    }

    void sum(const LinearEpilogue& addends, const TensorView& block, Stream& stream) {
        wait_for_transfers(stream);
        std::vector<TensorView> terms;
        terms.reserve(steps().size() + 2);
        for (int rank = 0; rank < tokens().group().size(); ++rank) {
            terms.push_back(term_of(rank));
        }
        sum_with_addends(std::move(terms), addends, block, stream);
    }

    void wait_for_transfers(Stream& stream) {
        for (Pending& transfer : transfers_) {
            transfer.wait(stream);
        }
        transfers_.clear();
    }

    TensorView y_;
    LinearEpilogue addends_;
    Tensor inbox_;
    std::vector<Pending> transfers_;  // After inbox_, so that they are joined before it is freed.
};

}  // namespace

Reduction reduce_pipeline(const Tokens& tokens, const TensorView& y, const LinearEpilogue& addends,
                          const OverlapRequest& request, Stream& stream) {
    if (tokens.group().size() == 1) {
        return {.pipeline = std::make_unique<BasicPipeline>(y), .epilogue = addends};
    }
    const PipelineKind kind =
        tokens.spread() == Spread::scattered ? PipelineKind::reduce_scatter : PipelineKind::all_reduce;
    agree_on_pipeline(request, kind, tokens, y, stream);
    const Strategy strategy = choose_strategy(request, kind, tokens, row_bytes_of(y), stream);
    if (strategy.overlap == Overlap::peer) {
        const auto make = strategy.is_small_all_reduce ? small_all_reduce : peer_reduce;
        if (auto pipeline = make(tokens, y, addends, request, stream)) {
            return {.pipeline = std::move(pipeline)};
        }
    }
    if (strategy.overlap != Overlap::off && !strategy.is_small_all_reduce) {
        return {.pipeline = std::make_unique<RingReduce>(tokens, y, addends, stream)};
    }
    if (addends.residual) {
        // A residual can dwarf the terms, so it stays out of a collective that may round at each hop.
        return {.pipeline =
                    std::make_unique<CollectiveReduce>(tokens, make_terms(tokens, y, stream), y, addends)};
    }
    // The bias joins the first rank's term, which saves a pass over y.
    const LinearEpilogue none;
    return {
        .pipeline = tokens.spread() == Spread::scattered
                        ? std::make_unique<CollectiveReduce>(tokens, make_terms(tokens, y, stream), y, none)
                        : std::make_unique<CollectiveReduce>(tokens, y, y, none),
        .epilogue = tokens.group().rank() == 0 ? addends : none};
}

}  // namespace weft::detail

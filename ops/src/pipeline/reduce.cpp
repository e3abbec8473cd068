// Compute, then reduce: scattered, or to all.

#include "pipeline/reduce.hpp"

#include <array>
#include <vector>

#include <weft/copy.hpp>

#include "kernels/norm/kernels.hpp"
#include "pipeline/peer_pipelines.hpp"

namespace weft::detail {

void sum_partials(std::span<const TensorView> partials, const LinearEpilogue& addends, const TensorView& y,
                  const RowNorm& norm, Stream& stream) {
    if (partials.front().dtype() == y.dtype() || y.dtype() == DType::f32) {
        sum_with_addends(partials, addends, y, norm, stream);
    } else {
        sum_with_addends(partials, addends, y, {}, stream);  // The norm's kernel reads no wider type.
        apply_norm(y, norm, stream);
    }
}

void Reduce::sum_ranks(std::span<const TensorView> partials, const LinearEpilogue& addends,
                       const TensorView& y, const RowNorm& norm, Stream& stream) const {
    if (!job_.in_slices) {
        sum_partials(partials, addends, y, norm, stream);
        return;
    }
    const int ranks = tokens_.group().size();
    const std::int64_t width = y.size(1);
    std::array<TensorView, slice_count> terms;
    for (int rank = 0; rank < ranks; ++rank) {
        const Range slices = slices_of_rank(ranks, rank);
        for (std::int64_t index = 0; index < slices.size(); ++index) {
            terms[slices.begin + index] = partials[rank].columns({index * width, (index + 1) * width});
        }
    }
    sum_partials(terms, addends, y, norm, stream);
}

void Reduce::sum_block(std::span<const TensorView> partials, const TensorView& sums, Stream& stream) const {
    if (is_scattered()) {
        sum_ranks(partials, job_.addends, sums, job_.norm, stream);
    } else {
        // Each rank norms all rows after the gather, which costs less than to gather the norms as well.
        const TensorView residual = job_.addends.residual.rows(tokens_.block());
        sum_ranks(partials, {.bias = job_.addends.bias, .residual = residual}, sums, {}, stream);
    }
}

namespace {

/// At one rank the producer writes y itself, and only the norm is left; or it writes a buffer, to be
/// converted.
class LoneReduce final : public Reduce {
public:
    using Reduce::Reduce;

private:
    void send(std::size_t /*step*/, Stream& /*stream*/) override {}
    void collect(Stream& stream) override {
        if (!job().partial) {
            sum_partials({&buffer(), 1}, job().addends, job().y, job().norm, stream);
        } else {
            apply_norm(job().y, job().norm, stream);
        }
    }
};

/// One collective straight into y. With addends or wider partial sums it goes elsewhere, and a last pass
/// writes y.
class CollectiveReduce final : public Reduce {
public:
    CollectiveReduce(const Tokens& tokens, const ReduceJob& job, Stream& stream)
        : Reduce(tokens, job, stream),
          adds_late_(job.addends.residual || job.addends.bias || job.widens()),
          scratch_(adds_late_ && job.partial ? Tensor(job.y.shape(), job.partial_type(), stream) : Tensor()) {
    }

private:
    TensorView sums() const {
        if (!adds_late_) {
            return job().y;
        }
        if (scratch_) {
            return scratch_;
        }
        return is_scattered() ? buffer().rows(tokens().block()) : buffer();
    }

    void send(std::size_t /*step*/, Stream& stream) override {
        const Group& group = tokens().group();
        if (tokens().total() == 0) {
            PeerMemory::count_empty_call(group);
        }
        pending_ = is_scattered() ? group.reduce_scatter_async(buffer(), sums(), stream,
                                                               {.partition = tokens().partition()})
                                  : group.all_reduce_async(buffer(), sums(), stream);
    }

    void collect(Stream& stream) override {
        pending_.wait(stream);
        if (adds_late_) {
            sum_partials(std::array{sums()}, job().addends, job().y, job().norm, stream);
        } else {
            apply_norm(job().y, job().norm, stream);
        }
    }

    bool adds_late_;
    Tensor scratch_;
    Pending pending_;
};

/// Step s computes the rows of the rank s + 1 ahead and sends them there, while this rank's rows come in from
/// as far behind. Its own rows are last, to cover the last transfer. To reduce to all, the ranks then gather
/// their sums.
class RingReduce final : public Reduce {
public:
    RingReduce(const Tokens& tokens, const ReduceJob& job, Stream& stream)
        : Reduce(tokens, job, stream),
          inbox_({(tokens.group().size() - 1) * tokens.block().size(), buffer().size(1)}, job.partial_type(),
                 stream) {
        step_through_ranks(tokens, 1, 1);
        transfers_.reserve(steps().size());
    }

private:
    /// What `rank` adds to this rank's rows.
    TensorView partial_of(int rank) const {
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
                buffer().rows(steps()[step]), tokens().neighbour(distance), partial_of(from), from, stream));
        } else if (!is_scattered()) {
            // Now rather than in collect(), so that the gather runs beside whatever comes between.
            const TensorView block = job().y.rows(tokens().block());
            sum(block, stream);
            transfers_.push_back(
                group.all_gather_async(block, job().y, stream, {.partition = tokens().partition()}));
        }
    }

    void collect(Stream& stream) override {
        if (is_scattered()) {
            sum(job().y, stream);
        } else {
            wait_for_transfers(stream);
            apply_norm(job().y, job().norm, stream);
        }
    }

    void sum(const TensorView& block, Stream& stream) {
        wait_for_transfers(stream);
        PerRank<TensorView> partials;
        for (int rank = 0; rank < tokens().group().size(); ++rank) {
            partials.push_back(partial_of(rank));
        }
        sum_block(partials, block, stream);
    }

    void wait_for_transfers(Stream& stream) {
        for (Pending& transfer : transfers_) {
            transfer.wait(stream);
        }
        transfers_.clear();
    }

    Tensor inbox_;
    std::vector<Pending> transfers_;  // After inbox_, so that they are joined before it is freed.
};

}  // namespace

Reduction reduce_pipeline(const Tokens& tokens, const ReduceJob& job, const OverlapRequest& request,
                          Stream& stream) {
    if (tokens.group().size() > 1) {
        return reduce_by(choose_reduction(tokens, job, request, stream), tokens, job, request, stream);
    }
    if (job.norm) {
        NormKernels::of(stream.device());
    }
    if (job.widens() && !job.has_gemm_producer) {
        return {.pipeline = std::make_unique<LoneReduce>(tokens, job, stream)};
    }
    if (!job.norm) {
        return {.pipeline = std::make_unique<BasicPipeline>(job.y), .epilogue = job.addends};
    }
    const ReduceJob in_y{.y = job.y, .norm = job.norm, .partial = job.y};
    return {.pipeline = std::make_unique<LoneReduce>(tokens, in_y, stream), .epilogue = job.addends};
}

Strategy choose_reduction(const Tokens& tokens, const ReduceJob& job, const OverlapRequest& request,
                          Stream& stream) {
    NormKernels::of(stream.device());  // Loads them before any wait is queued. The caller may norm meanwhile.
    const CallScope scope = tokens.advise();
    const PipelineKind kind =
        tokens.spread() == Spread::scattered ? PipelineKind::reduce_scatter : PipelineKind::all_reduce;
    agree_on_pipeline(request, kind, tokens, job.y, stream, job.norm);
    const std::int64_t width = job.partial_width(tokens.group().size());
    const Strategy strategy =
        choose_strategy(request, kind, tokens, row_bytes_for(width, job.partial_type()), stream);
    if (strategy.is_small_all_reduce && width != job.y.size(1)) {
        return {Overlap::off, "the small all-reduce takes one term from each rank"};
    }
    if (strategy.is_small_all_reduce && job.in_slices &&
        size_of(job.partial_type()) < size_of(job.y.dtype())) {
        return {Overlap::off, "the small all-reduce would round the total of an f32 y"};
    }
    return strategy;
}

Reduction reduce_by(const Strategy& strategy, const Tokens& tokens, const ReduceJob& job,
                    const OverlapRequest& request, Stream& stream) {
    const CallScope scope = tokens.advise();
    const bool is_scattered = tokens.spread() == Spread::scattered;
    if (strategy.overlap == Overlap::peer) {
        const auto make = strategy.is_small_all_reduce ? small_all_reduce : peer_reduce;
        if (auto pipeline = make(tokens, job, request, stream)) {
            return {.pipeline = std::move(pipeline)};
        }
    }
    if (strategy.overlap != Overlap::off && !strategy.is_small_all_reduce) {
        return {.pipeline = std::make_unique<RingReduce>(tokens, job, stream)};
    }
    if (job.in_slices) {
        return {.pipeline = ordered_reduce(tokens, job, stream)};
    }
    if (job.addends.residual || job.partial || job.widens()) {
        // A residual can dwarf the partial sums, so it stays out of a collective that may round at each hop.
        return {.pipeline = std::make_unique<CollectiveReduce>(tokens, job, stream)};
    }
    // The bias joins the first rank's partial sum, which saves a pass over y.
    const ReduceJob rest{.y = job.y, .norm = job.norm, .partial = is_scattered ? TensorView() : job.y};
    return {.pipeline = std::make_unique<CollectiveReduce>(tokens, rest, stream),
            .epilogue = tokens.group().rank() == 0 ? job.addends : LinearEpilogue()};
}

std::unique_ptr<Pipeline> start_reduction(const Tokens& tokens, const ReduceJob& job, Overlap overlap,
                                          Stream& stream) {
    auto pipeline = reduce_pipeline(tokens, job, hidden_if(true, overlap), stream).pipeline;
    pipeline->start(stream);
    for (std::size_t step = 0; step < pipeline->steps().size(); ++step) {
        pipeline->acquire(step, stream);
        pipeline->release(step, stream);
    }
    return pipeline;
}

void reduce_partial(const Tokens& tokens, ReduceJob job, Overlap overlap, Stream& stream) {
    if (tokens.group().size() == 1) {
        sum_partials({&job.partial, 1}, job.addends, job.y, job.norm, stream);
        return;
    }
    Tensor staged;
    if (!job.partial.is_contiguous() || job.partial.dtype() != job.partial_type()) {
        staged = Tensor(job.partial.shape(), job.partial_type(), stream);
        copy(job.partial, staged, stream);
        job.partial = static_cast<const TensorView&>(staged);
    }
    start_reduction(tokens, job, overlap, stream)->finish(stream);
}

}  // namespace weft::detail

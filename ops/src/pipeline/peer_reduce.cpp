// Compute, then reduce over peer memory: scattered, or to all.

#include <utility>

#include <weft/copy.hpp>

#include "gemm/flagged_schedule.hpp"
#include "peer/exchange.hpp"
#include "pipeline/peer_pipelines.hpp"
#include "pipeline/reduce.hpp"

namespace weft::detail {
namespace {

struct Exchanges {
    std::unique_ptr<ScatterExchange> scatter{};
    std::unique_ptr<GatherExchange> gather{};  ///< Only to reduce to all.
};

/// A view with the shape of all rows of y, which is never read or written.
TensorView shape_only(const Tokens& tokens, const TensorView& y) {
    alignas(256) static constexpr std::byte placeholder{};
    return {&placeholder, y.dtype(), {tokens.total(), y.size(1)}, y.location()};
}

/// Whether the producer may store its partial sums in the other ranks' memory. No kernel does so with wider
/// partial sums.
bool may_skip_buffer(const ReduceJob& job) {
    return job.has_gemm_producer && !job.widens();
}

/// Step s computes the rows of the rank s + 1 ahead, which go to a slot in its memory. This rank's own rows
/// are last, and are summed with its slots. To reduce to all, the ranks then gather their sums.
class PeerReduce final : public Reduce, public FlaggedSchedule {
public:
    PeerReduce(const Tokens& tokens, const ReduceJob& job, const OverlapRequest& request, Exchanges exchanges,
               Stream& stream)
        : Reduce(tokens, job, stream, may_skip_buffer(job) ? shape_only(tokens, job.y) : job.partial),
          scatter_(std::move(exchanges.scatter)),
          gather_(std::move(exchanges.gather)),
          needs_(request.needs),
          // A kernel that sums must wait for the other ranks, which is a loss when other work could run
          // instead. The norm of scattered rows goes with their sum, and needs them whole.
          sums_in_launch_(!request.is_hidden && !job.widens() && !(job.norm && is_scattered())),
          has_buffer_(!may_skip_buffer(job)) {
        if (!is_scattered() && !job.y.is_contiguous() && (job.partial || !has_buffer_ || job.widens())) {
            scratch_ = Tensor(job.y.shape(), job.y.dtype(), stream);
        }
        if (!has_buffer_ && !sums_in_launch_) {
            own_partial_ = Tensor({tokens.block().size(), job.y.size(1)}, job.y.dtype(), stream);
        }
        step_through_ranks(tokens, 1, 1);
    }

    void start(Stream& /*stream*/) override { scatter_->begin(); }

    const FlaggedLaunch& flagged_launch() override {
        const PeerMemory& memory = scatter_->memory();
        launch_ = {.kind = FlaggedLaunch::Kind::scatter,
                   .buffer = buffer(),
                   .epoch = scatter_->epoch(),
                   .limit = memory.backend().wait_limit(),
                   .max_sms = memory.sm_budget(/*beside_copies=*/false)};
        launch_.segments.reserve(steps().size());
        for (std::size_t step = 0; step < steps().size(); ++step) {
            launch_.segments.push_back(segment(step));
        }
        if (sums_in_launch_) {
            const LinearEpilogue& addends = job().addends;
            launch_.sum = {
                .bias = addends.bias,
                .residual = is_scattered() ? addends.residual : addends.residual.rows(tokens().block()),
                .total = own_sums()};
            launch_.sum->partials.reserve(steps().size());
            for (int source = 0; source < tokens().group().size(); ++source) {
                launch_.sum->partials.push_back(
                    source == rank() ? FlaggedPartial{}
                                     : FlaggedPartial{partial_of(source), scatter_->arrival(source)});
            }
        }
        return launch_;
    }

    const TensorView& buffer_for_steps(Stream& stream) override {
        if (!std::exchange(has_buffer_, true)) {
            own_partial_ = {};
            adopt_buffer(Tensor(buffer().shape(), buffer().dtype(), stream));
        }
        return buffer();
    }

    void before_launch(Stream& /*stream*/) override {
        release_all();
        scatter_->prepare_stores(tokens().partition());
    }

    void after_launch(Stream& stream) override {
        if (sums_in_launch_) {
            is_summed_ = true;
            scatter_->end();
        }
        gather_sums(stream);
    }

private:
    FlaggedSchedule* as_flagged() override { return this; }

    int rank() const { return tokens().group().rank(); }
    int owner_of(std::size_t step) const { return tokens().neighbour(static_cast<int>(step) + 1); }

    /// What `source` adds to this rank's rows.
    TensorView partial_of(int source) const {
        const TensorView own = own_partial_ ? TensorView(own_partial_) : buffer().rows(tokens().block());
        return source == rank() ? own : scatter_->slot(rank(), source, own);
    }

    /// Where the sums of all ranks meet, which must be contiguous. The partial sums are spent by then, but a
    /// given one must stay as it is.
    TensorView all_sums() const {
        if (scratch_) {
            return scratch_;
        }
        return job().y.is_contiguous() ? job().y : buffer();
    }
    TensorView own_sums() const { return is_scattered() ? job().y : all_sums().rows(tokens().block()); }

    FlaggedSegment segment(std::size_t step) const {
        const Range rows = steps()[step];
        const int owner = owner_of(step);
        if (rows.empty() || (owner == rank() && sums_in_launch_)) {
            return {.rows = rows};
        }
        if (owner == rank()) {
            return {.rows = rows, .destination = partial_of(owner)};
        }
        return {.rows = rows,
                .destination = scatter_->slot(owner, rank(), buffer().rows(rows)),
                .signal = scatter_->signal(owner),
                .counter = scatter_->counter(owner)};
    }

    void send(std::size_t step, Stream& stream) override {
        start(stream);
        if (owner_of(step) != rank()) {
            scatter_->send(owner_of(step), buffer().rows(steps()[step]));
        } else {
            gather_sums(stream);
        }
    }

    /// Now rather than in collect(), so that the gather runs beside whatever comes between.
    void gather_sums(Stream& stream) {
        if (gather_) {
            sum(stream);
            gather_->start(own_sums(), all_sums(), tokens().partition());
        }
    }

    void sum(Stream& stream) {
        if (std::exchange(is_summed_, true)) {
            return;
        }
        PerRank<TensorView> partials;
        for (int source = 0; source < tokens().group().size(); ++source) {
            partials.push_back(partial_of(source));
            if (needs_ != nullptr && source != rank()) {
                needs_->clear_unsent(source, partials[source], stream);
            }
        }
        scatter_->await_slots();
        sum_block(partials, own_sums(), stream);
        scatter_->end();
    }

    void collect(Stream& stream) override {
        sum(stream);
        if (gather_) {
            gather_->end();
            copy(all_sums(), job().y, stream);
            apply_norm(job().y, job().norm, stream);
        }
    }

    Tensor scratch_;
    Tensor own_partial_;  // Stands in for this rank's rows of a buffer that has no memory.
    std::unique_ptr<ScatterExchange> scatter_;
    std::unique_ptr<GatherExchange> gather_;
    const TokenNeeds* needs_;
    bool sums_in_launch_;
    bool has_buffer_;
    bool is_summed_ = false;
    FlaggedLaunch launch_;
};

/// One kernel, when the one step is released. It works in one type, so a second pass rounds wider sums.
class SmallReduce final : public Reduce {
public:
    SmallReduce(const Tokens& tokens, const ReduceJob& job, std::shared_ptr<PeerMemory> memory,
                Stream& stream)
        : Reduce(tokens, job, stream),
          memory_(std::move(memory)),
          scratch_(job.widens() && job.partial ? Tensor(job.y.shape(), job.partial_type(), stream)
                                               : Tensor()) {}

private:
    void send(std::size_t /*step*/, Stream& stream) override {
        const LinearEpilogue& addends = job().addends;
        if (job().widens()) {
            const TensorView& sums = scratch_ ? scratch_ : buffer();
            memory_->small_all_reduce(buffer(), {}, {}, sums, stream, {});
            sum_partials({&sums, 1}, addends, job().y, job().norm, stream);
            return;
        }
        memory_->small_all_reduce(buffer(), addends.bias.broadcast_to(job().y.shape()), addends.residual,
                                  job().y, stream, job().norm.ref());
        quantize_normed(job().norm, stream);
    }

    void collect(Stream& /*stream*/) override {}

    std::shared_ptr<PeerMemory> memory_;
    Tensor scratch_;  // For the sums of a given partial sum, which must stay as it is.
};

}  // namespace

std::unique_ptr<Pipeline> peer_reduce(const Tokens& tokens, const ReduceJob& job,
                                      const OverlapRequest& request, Stream& stream) {
    const std::int64_t width = job.partial_width(tokens.group().size());
    Exchanges exchanges{
        .scatter = open_exchange<ScatterExchange>(tokens, width, job.partial_type(), request, stream)};
    if (exchanges.scatter && tokens.spread() == Spread::replicated) {
        exchanges.gather =
            open_exchange<GatherExchange>(tokens, job.y.size(1), job.y.dtype(), request, stream);
    }
    if (!exchanges.scatter || (tokens.spread() == Spread::replicated && !exchanges.gather)) {
        return nullptr;
    }
    return std::make_unique<PeerReduce>(tokens, job, request, std::move(exchanges), stream);
}

std::unique_ptr<Pipeline> small_all_reduce(const Tokens& tokens, const ReduceJob& job,
                                           const OverlapRequest& request, Stream& stream) {
    std::shared_ptr<PeerMemory> memory = PeerMemory::of(tokens.group(), stream);
    const std::int64_t bytes = tokens.total() * row_bytes_for(job.y.size(1), job.partial_type()).chunked;
    if (!try_to_grow(request, [&] { memory->reserve_small(tokens.group(), bytes, stream); })) {
        return nullptr;
    }
    ReduceJob placed = job;
    // A residual may be y, which the partial sum would overwrite.
    if (!job.partial && !job.addends.residual && !job.widens()) {
        placed.partial = job.y;
    }
    return std::make_unique<SmallReduce>(tokens, placed, std::move(memory), stream);
}

}  // namespace weft::detail

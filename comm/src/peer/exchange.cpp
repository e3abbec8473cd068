#include "peer/exchange.hpp"

#include <utility>

#include <weft/copy.hpp>
#include <weft/trace_scope.hpp>

#include "group/pending.hpp"

namespace weft::detail {

PeerExchange::PeerExchange(const Group& group, PeerMemory::Kind kind, const ExchangeShape& shape,
                           Stream& stream)
    : memory_(PeerMemory::of(group, stream)),
      kind_(kind),
      stream_(stream.backend().shared_from_this()),
      mover_(shape.mover),
      lane_(mover_ ? memory_->kernel_lane() : memory_->lane()),
      index_(memory_->open(group, kind, shape, stream)) {}

PeerExchange::~PeerExchange() {
    try {
        end();
    } catch (...) {
        memory_->roster().job->fail(std::current_exception());
    }
}

void PeerExchange::begin_with(const ShardCopy& copy) {
    if (std::exchange(has_begun_, true)) {
        return;
    }
    capture_ = stream_.backend().capture_id();
    memory_->channel(kind_, *index_).begin_use(stream_, capture_);
    FlagStep step = memory_->opening_step(kind_, *index_);
    step.copy = copy;
    memory_->backend().run(step, stream_);
}

void PeerExchange::end() {
    if (!index_ || std::exchange(has_ended_, true)) {
        return;
    }
    // What was begun in a capture that is over never ran, and its events mean nothing.
    if (has_begun_ && capture_ == stream_.backend().capture_id()) {
        if (lane_done_) {
            wait_for_lane(*lane_done_);
        }
        memory_->backend().run(memory_->closing_step(kind_, *index_), stream_);
        memory_->channel(kind_, *index_).end_use(stream_, capture_);
    }
    memory_->close(kind_, *index_, has_begun_);
}

void PeerExchange::await_all(PeerMemory::Flags flags) {
    memory_->backend().run(memory_->step_with_all(kind_, *index_, nullptr, flags), stream_);
}

Stream& PeerExchange::fork() {
    wait_for_success(lane_, stream_.record(), stream_.device().backend().failure());
    return lane_;
}

void PeerExchange::transfer(int peer, const TensorView& source, const TensorView& target) {
    if (target.bytes() == 0) {
        return;
    }
    if (mover_) {
        mover_(peer, source, target, lane_);
    } else {
        lane_.backend().transfer(source.data(), target.data(), target.bytes());
    }
}

void PeerExchange::wait_for_lane(const Event& event) {
    wait_for_success(stream_, event, lane_.device().backend().failure());
}

void GatherExchange::start(const TensorView& shard, const TensorView& whole, const Partition& rows) {
    if (has_begun()) {
        return;
    }
    const TraceScope offer("peer offer", stream());
    const TensorView own_rows = whole.rows(rows.range(rank()));
    if (!shard.is_contiguous()) {
        copy(shard, own_rows, stream());
    }
    auto* const place = static_cast<std::byte*>(own_rows.data());
    const auto* const source = shard.is_contiguous() ? static_cast<const std::byte*>(shard.data()) : place;
    // Waiting for the others here rather than on the lane leaves the lane nothing that needs an SM.
    begin_with({.source = source,
                .bytes = shard.bytes(),
                .outbox = region().of(rank()),
                .own_rows = source == place ? nullptr : place,
                .channel = &own(),
                .most_blocks = memory().most_copy_blocks()});

    Stream& lane = fork();
    for (int distance = 1; distance < size(); ++distance) {
        const int peer = source_at(distance);
        const TensorView target = whole.rows(rows.range(peer));
        const TraceScope pull("peer pull", lane);
        transfer(peer, {region().of(peer), target.dtype(), target.shape(), target.location()}, target);
        if (!has_mover()) {
            // Not from this rank's memory, since a copy within one GPU takes an SM.
            memory().backend().set_flag(&memory().control(peer)->one, &own().arrived[peer], lane);
        }
        if (waits_for_events()) {
            arrivals_.push_back(lane.record());
        }
    }
    mark_lane();
}

void GatherExchange::await_rows(int distance) {
    if (distance == 0 || has_ended()) {
        return;
    }
    if (waits_for_events()) {
        wait_for_lane(arrivals_.at(distance - 1));
    } else {
        memory().backend().run(FlagStep{.epoch = epoch(), .waits = {arrival(source_at(distance))}}, stream());
    }
}

TensorView ScatterExchange::slot(int owner, int source, const TensorView& like) const {
    return {region().slot(owner, source), like.dtype(), like.shape(), like.location()};
}

void ScatterExchange::send(int owner, const TensorView& partial) {
    Stream& lane = fork();
    const TraceScope scope("peer push", lane);
    transfer(owner, partial, slot(owner, rank(), partial));
    memory().backend().copy_flag(epoch(), &words(owner).arrived[rank()], lane);
    mark_lane();
}

void ScatterExchange::await_slots() {
    const TraceScope scope("peer wait", stream());
    await_all(&ChannelWords::arrived);
}

void ScatterExchange::prepare_stores(const Partition& rows) {
    begin();
    FlagStep step{.epoch = &own().epoch};
    bool has_signals = false;
    for (int owner = 0; owner < size(); ++owner) {
        if (owner != rank() && rows.size(owner) == 0) {
            step.signals[owner] = signal(owner);
            has_signals = true;
        }
    }
    if (has_signals) {
        memory().backend().run(step, stream());
    }
}

}  // namespace weft::detail

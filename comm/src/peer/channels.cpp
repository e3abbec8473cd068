// How exchanges take, open and close the channels of a PeerMemory.

#include "backend.hpp"
#include "peer/peer_memory.hpp"

namespace weft::detail {
namespace {

std::uint32_t digest_of_exchange(const ExchangeShape& shape, std::uint64_t place) {
    // Only how the split departs from the even one, so that a wrong total changes nothing but the tokens.
    const Partition& rows = shape.rows;
    std::uint64_t split = 0;
    for (int rank = 0; rank < rows.parts(); ++rank) {
        const std::int64_t even = rows.total() / rows.parts() + (rank < rows.total() % rows.parts() ? 1 : 0);
        split = mix(split, static_cast<std::uint64_t>(rows.size(rank) - even));
    }
    return digest_of(
        {place, split, static_cast<std::uint64_t>(shape.features), static_cast<std::uint64_t>(shape.dtype),
         (shape.is_in_all_reduce ? 1U : 0U) | (shape.mover ? 2U : 0U)},
        rows.total());
}

}  // namespace

std::optional<int> PeerMemory::open(const Group& group, Kind kind, const ExchangeShape& shape,
                                    Stream& stream) {
    const std::lock_guard lock(mutex_);
    give_back_unused_growth(group, stream);
    for (int index = 0; index < channels_per_kind; ++index) {
        if (Channel& free = channel(kind, index); !free.is_open) {
            free.digest = digest_of_exchange(shape, calls_);
            grow(group, kind, index, shape.rows.largest_size() * shape.features * size_of(shape.dtype),
                 stream);
            free.is_open = true;
            ++calls_;
            return index;
        }
    }
    return std::nullopt;
}

void PeerMemory::close(Kind kind, int index, bool has_begun) noexcept {
    const std::lock_guard lock(mutex_);
    channel(kind, index).is_open = false;
    // One rank alone may have been refused a call, and make it again.
    calls_ -= has_begun ? 0 : 1;
}

Stream& PeerMemory::kernel_lane() {
    const std::lock_guard lock(mutex_);
    if (!kernel_lane_) {
        kernel_lane_ = lane_.device().make_stream({.priority = Priority::high});
    }
    return *kernel_lane_;
}

void PeerMemory::count_empty_call(const Group& group) {
    if (const std::shared_ptr<PeerMemory>& memory = group.state().peer_memory()) {
        const std::lock_guard lock(memory->mutex_);
        ++memory->calls_;
    }
}

ChannelWords& PeerMemory::words(int rank, Kind kind, int index) const {
    return kind == Kind::gather ? control(rank)->gathers[index] : control(rank)->scatters[index];
}

FlagStep PeerMemory::step_with_all(Kind kind, int index, Flags raised, Flags awaited) const {
    ChannelWords& own = words(roster_->rank, kind, index);
    FlagStep step{.epoch = &own.epoch};
    for (int peer = 0; peer < roster_->size(); ++peer) {
        if (peer != roster_->rank) {
            step.signals[peer] =
                raised != nullptr ? &(words(peer, kind, index).*raised)[roster_->rank] : nullptr;
            step.waits[peer] = awaited != nullptr ? &(own.*awaited)[peer] : nullptr;
        }
    }
    return step;
}

FlagStep PeerMemory::opening_step(Kind kind, int index) {
    FlagStep step = step_with_all(kind, index, nullptr, &ChannelWords::consumed);
    step.advance = true;
    step.digest = channel(kind, index).digest;
    for (int peer = 0; peer < roster_->size(); ++peer) {
        if (peer != roster_->rank) {
            step.announcements[peer] = &words(peer, kind, index).started[roster_->rank];
            step.checks[peer] =
                kind == Kind::gather ? &words(roster_->rank, kind, index).started[peer] : nullptr;
        }
    }
    return step;
}

FlagStep PeerMemory::closing_step(Kind kind, int index) {
    FlagStep step = step_with_all(kind, index, &ChannelWords::consumed, nullptr);
    step.digest = channel(kind, index).digest;
    for (int peer = 0; peer < roster_->size() && kind == Kind::scatter; ++peer) {
        step.checks[peer] =
            peer != roster_->rank ? &words(roster_->rank, kind, index).started[peer] : nullptr;
    }
    return step;
}

void PeerMemory::Channel::begin_use(Stream& stream, std::uint64_t capture) {
    // The caller orders a graph's replays with all else.
    if (last_use && last_capture == capture && last_stream != &stream.backend()) {
        stream.wait(*last_use);
    }
    is_in_graph = is_in_graph || capture != 0;
    bytes_before.reset();
    must_shrink = false;
}

void PeerMemory::Channel::end_use(Stream& stream, std::uint64_t capture) {
    last_use = stream.record();
    last_capture = capture;
    last_stream = &stream.backend();
}

}  // namespace weft::detail

#pragma once

// One use of a channel of peer memory, from one stream: the protocol of docs/internals.md.

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "peer/peer_memory.hpp"

namespace weft::detail {

/// Holds a channel from construction to end(), which destruction implies.
class PeerExchange {
public:
    PeerExchange(const PeerExchange&) = delete;
    PeerExchange& operator=(const PeerExchange&) = delete;

    /// False if the group had no channel left. Nothing else may be called then.
    explicit operator bool() const { return index_.has_value(); }

    /// Makes the stream wait for this rank's copies and raise *consumed*, and frees the channel. Later calls
    /// do nothing.
    void end();

    PeerMemory& memory() const { return *memory_; }

protected:
    /// May grow the channel, as PeerMemory::reserve does.
    PeerExchange(const Group& group, PeerMemory::Kind kind, const ExchangeShape& shape, Stream& stream);
    ~PeerExchange();

    int rank() const { return memory_->roster().rank; }
    int size() const { return memory_->roster().size(); }
    bool has_begun() const { return has_begun_; }
    bool has_ended() const { return has_ended_; }
    bool is_captured() const { return capture_ != 0; }
    Stream& stream() { return stream_; }
    const Region& region() const { return memory_->channel(kind_, *index_).region; }
    ChannelWords& words(int of_rank) const { return memory_->words(of_rank, kind_, *index_); }
    ChannelWords& own() const { return words(rank()); }

    /// Queues the opening step, with this `copy` in it. Later calls do nothing.
    void begin_with(const ShardCopy& copy);
    /// Makes the stream wait for these flags of all other ranks.
    void await_all(PeerMemory::Flags flags);

    /// The lane, now behind the stream's work so far.
    Stream& fork();
    /// Marks the lane's work so far for end().
    void mark_lane() { lane_done_ = lane_.record(); }
    /// Copies the rows of that rank's shard on the lane: all, or those that the mover picks.
    void transfer(int peer, const TensorView& source, const TensorView& target);
    bool has_mover() const { return static_cast<bool>(mover_); }
    void wait_for_lane(const Event& event);

private:
    std::shared_ptr<PeerMemory> memory_;
    PeerMemory::Kind kind_;
    Stream stream_;
    RowMover mover_;
    Stream& lane_;
    std::optional<int> index_;
    std::optional<Event> lane_done_;
    std::uint64_t capture_ = 0;
    bool has_begun_ = false;
    bool has_ended_ = false;
};

/// Every rank puts its shard in its outbox, from where the others' copy engines fetch it into memory of their
/// own. So the result can live as long as it likes, and once started it needs no other rank, and
/// without a RowMover no SM.
class GatherExchange final : public PeerExchange {
public:
    GatherExchange(const Group& group, const ExchangeShape& shape, Stream& stream)
        : PeerExchange(group, PeerMemory::Kind::gather, shape, stream) {}

    /// Queues all of it, once. `whole` is contiguous, and `shard` may be this rank's rows of it. The rows of
    /// the rank just behind come first.
    void start(const TensorView& shard, const TensorView& whole, const Partition& rows);
    /// Makes the stream wait for the rows of the rank `distance` behind. After start().
    void await_rows(int distance);
    /// Reaches epoch() when that rank's rows are here. Not with a RowMover.
    const std::uint32_t* arrival(int peer) const { return &own().arrived[peer]; }
    /// A constant, so that the host can raise those flags without knowing how often graphs have been
    /// replayed.
    std::uint32_t* epoch() const { return &memory().control(rank())->one; }

private:
    int source_at(int distance) const { return (rank() + size() - distance) % size(); }

    /// In a capture a wait needs an edge of the graph, and none may spin for a kernel that has yet to start.
    bool waits_for_events() const { return is_captured() || has_mover(); }

    std::vector<Event> arrivals_;
};

/// Every rank writes its partial sum of another's rows into a slot in that owner's memory, and then raises a
/// flag.
class ScatterExchange final : public PeerExchange {
public:
    ScatterExchange(const Group& group, const ExchangeShape& shape, Stream& stream)
        : PeerExchange(group, PeerMemory::Kind::scatter, shape, stream) {}

    /// Queues the wait until all ranks have consumed the last exchange, and the step to the next epoch. Later
    /// calls do nothing.
    void begin() { begin_with({}); }
    const std::uint32_t* epoch() const { return &own().epoch; }

    /// Where `source` leaves its partial sum for `owner`, in the shape and type of `like`. One of them is
    /// this rank.
    TensorView slot(int owner, int source, const TensorView& like) const;
    /// Reaches the epoch when that rank's slot here is full.
    const std::uint32_t* arrival(int source) const { return &own().arrived[source]; }

    /// Has a copy engine or the mover take `partial`, which is contiguous, to its owner once the stream has
    /// written it.
    void send(int owner, const TensorView& partial);
    /// Makes the stream wait for all slots.
    void await_slots();

    // For a kernel that stores the partial sums itself, in place of send().

    std::uint32_t* signal(int owner) const { return &words(owner).arrived[rank()]; }
    std::uint32_t* counter(int owner) const { return &own().counters[owner]; }
    /// Before the kernel. Raises the signals of the ranks without rows, which the kernel skips.
    void prepare_stores(const Partition& rows);
};

}  // namespace weft::detail

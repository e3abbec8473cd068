#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <weft/group.hpp>

#include "peer/farewell.hpp"
#include "peer/region.hpp"

namespace weft::detail {

/// Queues a kernel that copies some rows of the `peer` rank's shard, in place of a copy engine that would
/// take all. Both matrices are contiguous. The kernel must wait for nothing.
using RowMover = std::function<void(int peer, const TensorView& source, const TensorView& target, Stream&)>;

/// The matrix whose rows an exchange moves. It must be the same on all ranks.
struct ExchangeShape {
    const Partition& rows;
    std::int64_t features = 0;
    DType dtype = DType::f32;
    bool is_in_all_reduce = false;
    RowMover mover{};  ///< All ranks have one, or none.
};

/// Staging that all ranks of a group map, with its flags. A group has one, for all its pipelines.
///
/// It is made of channels, each of which serves one exchange at a time (peer/exchange.hpp) and has its own
/// memory and epoch. Ranks make the same calls in the same order, so they take the same channels and grow
/// them together. What is queued could also run in the order of those calls, one thing at a time. So neither
/// a shared hardware queue nor a host that blocks behind a waiting kernel can cause a deadlock.
class PeerMemory {
public:
    using Kind = ChannelKind;
    using Flags = WordPerRank ChannelWords::*;

    struct Channel {
        /// Puts `stream` behind the last use, on whichever stream that was. `capture` is its capture_id().
        void begin_use(Stream& stream, std::uint64_t capture);
        void end_use(Stream& stream, std::uint64_t capture);

        Region region{};
        bool is_open = false;
        bool is_in_graph = false;  ///< The region has been captured, and so must never be freed.
        std::optional<Event> last_use{};
        std::uint64_t last_capture = 0;  ///< That of last_use.
        const StreamBackend* last_stream =
            nullptr;  ///< Only compared. A stream that is gone has no work left.
        /// The size to go back to, while it has grown for a call that has yet to begin.
        std::optional<std::int64_t> bytes_before{};
        bool must_shrink = false;  ///< That call has been refused other staging.
        /// The least size that the ranks could not get.
        std::int64_t refused_bytes = std::numeric_limits<std::int64_t>::max();
        std::string refusal{};
        std::uint32_t digest = 0;  ///< Of the exchange that has it open.
    };

    /// That of a group of two or more. The first call is collective, waits on the host, and tests the links.
    /// Throws unless the group can serve `stream`.
    static std::shared_ptr<PeerMemory> of(const Group& group, Stream& stream);
    /// Collective. Gives the group a new PeerMemory over this back end.
    static std::shared_ptr<PeerMemory> attach(const Group& group, std::unique_ptr<PeerBackend> backend);
    /// The same over `controls` that the caller has mapped and initialised. It communicates and tests
    /// nothing.
    static std::shared_ptr<PeerMemory> attach(const Group& group, std::unique_ptr<PeerBackend> backend,
                                              Region controls);
    /// For a pipeline that queues nothing since it has no tokens. On another rank it may have some, and must
    /// not then be paired with this rank's next call.
    static void count_empty_call(const Group& group);
    /// The most ranks of the job that use the GPU of one of the group's. It needs no communication.
    static int ranks_per_gpu(const Group& group);

    PeerMemory(const Group& group, std::unique_ptr<PeerBackend> backend);
    PeerMemory(const PeerMemory&) = delete;
    PeerMemory& operator=(const PeerMemory&) = delete;
    /// Waits until no other rank uses this one's memory, unless the job has failed. What another may still
    /// map a few seconds later is never freed.
    ~PeerMemory();

    /// Empty if it works. The same on all ranks. If not, nothing below may be called but abandon().
    const std::string& why_unavailable() const { return why_unavailable_; }
    /// Fails the job if work is in flight, and waits for no other rank from now on.
    void abandon() noexcept;

    /// Makes room for any layer's step on shards of `bytes`. Collective. Growth waits on the host, and if any
    /// rank cannot grow, all give back what they gained and throw OutOfMemory.
    void reserve(const Group& group, std::int64_t bytes, Stream& stream);
    /// The same for small all-reduces alone, of up to `bytes` by chunked_row_bytes().
    void reserve_small(const Group& group, std::int64_t bytes, const Stream& stream);
    /// What this rank holds, without the flags.
    std::int64_t staging_bytes() const;

    /// Queues total = the sum of all ranks' `partial`, plus `bias` and `residual`, which are optional. All
    /// are matrices of one shape, for which reserve_small() has made room. The same kernel writes the `norm`
    /// of the total, if all ranks have one.
    void small_all_reduce(const TensorView& partial, const TensorView& bias, const TensorView& residual,
                          const TensorView& total, Stream& stream, const NormRef& norm = {});

    /// How many SMs a kernel that waits for flags may take; with `beside_copies`, for flags that this rank's
    /// own copies or kernels have yet to raise.
    int sm_budget(bool beside_copies) const;

    // For exchanges.

    /// The index of a free channel, grown as by reserve(); nothing if all are open.
    std::optional<int> open(const Group& group, Kind kind, const ExchangeShape& shape, Stream& stream);
    void close(Kind kind, int index, bool has_begun) noexcept;
    Channel& channel(Kind kind, int index) { return channels_[static_cast<std::size_t>(kind)][index]; }
    Control* control(int rank) const { return reinterpret_cast<Control*>(controls_.of(rank)); }
    ChannelWords& words(int rank, Kind kind, int index) const;
    /// Raises `raised` on all other ranks, and awaits their `awaited`. Either may be null.
    FlagStep step_with_all(Kind kind, int index, Flags raised, Flags awaited) const;
    /// Waits until all ranks have consumed the channel's last exchange, and announces the next. A gather then
    /// waits for the others to do so.
    FlagStep opening_step(Kind kind, int index);
    /// Raises *consumed*. A reduction checks the others' digests only now, so that it starts without them.
    FlagStep closing_step(Kind kind, int index);
    /// For a ShardCopy.
    int most_copy_blocks() const;

    const Roster& roster() const { return *roster_; }
    PeerBackend& backend() const { return *backend_; }
    /// The stream of the copy engines.
    Stream& lane() { return lane_; }
    /// That of RowMovers. On the other, they would keep copies waiting for an SM behind a kernel that spins.
    Stream& kernel_lane();

private:
    static void check_not_capturing(const Stream& stream);
    void connect(GroupState& group);
    void agree_on_reduce_grid(GroupState& group);
    void grow(const Group& group, Kind kind, Channel& channel, std::int64_t bytes, const Stream& stream);
    void grow(const Group& group, Kind kind, int index, std::int64_t shard_bytes, Stream& stream);
    void compare_calls(Kind kind, int index, Stream& stream);
    void give_back_unused_growth(const Group& group, const Stream& stream);
    /// Calls visit(kind, channel) for those of gathers and reductions.
    template <class Visit>
    void for_each_channel(const Visit& visit) {
        for (const Kind kind : {Kind::gather, Kind::scatter}) {
            for (int index = 0; index < channels_per_kind; ++index) {
                visit(kind, channel(kind, index));
            }
        }
    }
    void follow_on_lane(const Channel& channel);
    void drain();
    void unmap_other_ranks() noexcept;

    std::shared_ptr<const Roster> roster_;
    std::unique_ptr<PeerBackend> backend_;
    int ranks_per_gpu_;
    ReduceGrid reduce_grid_;
    std::string why_unavailable_;
    Farewell farewell_;
    Region controls_;
    mutable std::mutex mutex_;  // For opening, closing and growing.
    std::array<std::array<Channel, channels_per_kind>, 2> channels_;
    Channel small_;
    /// The place in the sequence: counts small all-reduces, and exchanges but for those dropped before they
    /// began.
    std::uint64_t calls_ = 0;
    std::vector<Region> kept_for_graphs_;
    Stream lane_;
    std::optional<Stream> kernel_lane_;
    bool is_abandoned_ = false;
};

}  // namespace weft::detail

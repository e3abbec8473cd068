#pragma once

// A Scheduler gives every role of a block the same sequence of Work. The loader's elected lane drives it: it
// calls claim() and then post() once before each Work and once after the last, and any whole warp may then
// call next(). At the end that lane calls retire().

#include <array>

#include "cuda/flags.cuh"
#include "gemm/sm90/device/stages.cuh"
#include "gemm/sm90/device/tiles.cuh"

namespace weft::detail::sm90 {

/// Pairs of blocks stay on their SMs, and claim items as they become free. So SMs that another kernel holds
/// cost only their share, and no item waits for a block that has not started. The pair's first block claims,
/// and tells all roles of both.
class ItemClaims {
public:
    struct Shared {
        __device__ __forceinline__ void init(std::uint32_t patience) {
#pragma unroll 1
            for (Barrier& barrier : posted) {
                barrier.init(1, patience);
            }
        }

        /// No slot needs releasing: the stages and the handover keep all roles of a pair within fewer items.
        static constexpr int slots = 2 * most_stages;
        std::array<int4, slots> items;
        std::array<Barrier, slots> posted;
    };

    /// Takes a round trip to L2, whose result only post() waits for. The launch's last claim sets the counter
    /// back to 0.
    __device__ __forceinline__ void claim() {
        const TileOrder& order = params_.order;
        if (place() == 0) {
            claimed_ = params_.claims != nullptr
                           ? static_cast<int>(atomicInc(params_.claims, order.items + order.clusters - 1))
                       : claimed_ < 0 ? static_cast<int>(blockIdx.x / blocks_per_pair)
                                      : claimed_ + order.clusters;
        }
    }

    /// The counter returns to 0 only once the most items that the launch may have are claimed.
    __device__ __forceinline__ void retire() {
        while (place() == 0 && claimed_ < params_.order.items) {
            claim();
        }
    }

protected:
    __device__ __forceinline__ ItemClaims(const PersistentParams& params, Shared& shared)
        : params_(params), shared_(shared) {}

    static __device__ __forceinline__ int place() { return static_cast<int>(blockIdx.x % blocks_per_pair); }
    __device__ __forceinline__ int claimed() const { return claimed_; }

    __device__ __forceinline__ void send(int4 item) {
        const int slot = count_ % Shared::slots;
#pragma unroll
        for (int block = 0; block < blocks_per_pair; ++block) {
            shared_.posted[slot].send_to_block(block, &shared_.items[slot], item);
        }
    }

    __device__ __forceinline__ int4 receive() {
        const int slot = count_ % Shared::slots;
        shared_.posted[slot].wait(count_++ / Shared::slots % 2);
        // The shuffles tell the compiler that these are the same across a warp.
        const auto uniform = [](int value) { return __shfl_sync(whole_warp, value, 0); };
        const int4 posted = shared_.items[slot];
        return {uniform(posted.x), uniform(posted.y), uniform(posted.z), uniform(posted.w)};
    }

    /// Makes receive() give its last item once more.
    __device__ __forceinline__ void step_back() { --count_; }

private:
    const PersistentParams& params_;
    Shared& shared_;
    unsigned count_ = 0;  // Of the items received.
    int claimed_ = -1;
};

/// The items are those of a TileOrder.
template <class Tile>
class ClaimedTiles : public ItemClaims {
public:
    using Params = PersistentParams;

    __device__ __forceinline__ ClaimedTiles(const Params& params, Shared& shared)
        : ItemClaims(params, shared), params_(params) {}

    __device__ __forceinline__ Pairing pairing() const {
        return {blocks_per_pair, 0, place(), !Tile::is_swapped};
    }

    /// While one role waits for another rank, all others wait for it. So barriers outlast the flags' own
    /// limit.
    __device__ __forceinline__ std::uint32_t patience() const {
        const std::uint64_t limit = params_.flags.limit.nanoseconds;
        return limit == 0 ? 0 : static_cast<std::uint32_t>(limit >> 30) + 16;
    }

    /// Started early, the next kernel could take the SMs that a schedule has left for what this one waits on.
    __device__ __forceinline__ bool lets_next_kernel_start() const {
        return !params_.source.axes.m.is_scheduled;
    }

    __device__ __forceinline__ void post() {
        if (place() != 0) {
            return;
        }
        TileOrder::Item item{};
        while (claimed() < params_.order.items && (item = params_.order.item(claimed())).units == 0) {
            claim();
        }
        send({item.pair, item.first_unit, item.units, item.tile});
    }

    __device__ __forceinline__ Work next() {
        const int4 item = receive();
        const int own = item.x * blocks_per_pair + place();
        return {.row_unit = Tile::is_swapped ? item.y : own,
                .first_panel = Tile::is_swapped ? own : item.y,
                .panels = item.z,
                .first_step = 0,
                .steps = params_.source.axes.k.units,
                .serial = item.w * blocks_per_pair + place()};
    }

    /// In a gather, the loader waits here for the rows to arrive.
    __device__ __forceinline__ void await_rows(const Work& work) {
        const FlagParams& flags = params_.flags;
        if (!Tile::is_swapped && flags.epoch != nullptr) {
            const int segment = params_.source.axes.m.locate(work.row_unit).part;
            if (flags.segments[segment].arrival != nullptr && (arrived_ >> segment & 1U) == 0) {
                await_flag(flags.segments[segment].arrival, *flags.epoch, flags.limit);
                fence_before_tma_reads();
                arrived_ |= 1U << segment;
            }
        }
    }

private:
    const Params& params_;
    std::uint32_t arrived_ = 0;  // A bit for each segment that is known to have.
};

/// Gives each claimed tile as one Work for each slice of k, in their order. Work::serial is the slice.
template <class Tile>
class ClaimedSlices : public ClaimedTiles<Tile> {
public:
    using Tiles = ClaimedTiles<Tile>;

    __device__ __forceinline__ ClaimedSlices(const PersistentParams& params, ItemClaims::Shared& shared)
        : Tiles(params, shared), slices_(params.slices) {}

    __device__ __forceinline__ void claim() {
        if (slice_ == 0) {
            Tiles::claim();
        }
    }

    __device__ __forceinline__ void post() {
        if (slice_ == 0) {
            Tiles::post();
        }
    }

    __device__ __forceinline__ Work next() {
        if (slice_ > 0) {
            this->step_back();
        }
        Work work = Tiles::next();
        work.first_step = slices_.first_steps[slice_];
        work.steps = slices_.first_steps[slice_ + 1] - work.first_step;
        work.serial = slice_;
        slice_ = slice_ + 1 == slices_.count ? 0 : slice_ + 1;
        return work;
    }

private:
    const Slices& slices_;
    int slice_ = 0;  // Of the next Work.
};

/// A block has one Work, and a cluster shares out the k of a tile, or of a pair of tiles. That spreads the
/// reading of b over all SMs when tiles are few. The grid is (the cluster, along m, along n).
template <class Tile>
class SplitK {
public:
    using Params = SplitParams;

    struct Shared {
        __device__ __forceinline__ void init(std::uint32_t /*patience*/) {}
    };

    __device__ __forceinline__ SplitK(const Params& params, Shared& /*shared*/) : params_(params) {}

    __device__ __forceinline__ Pairing pairing() const {
        const int place = static_cast<int>(blockIdx.x) & (params_.pairing - 1);
        return {params_.pairing, static_cast<int>(blockIdx.x) - place, place, params_.shares_b};
    }

    __device__ __forceinline__ int split() const {
        return static_cast<int>(blockIdx.x) >> (params_.pairing - 1);
    }
    __device__ __forceinline__ std::uint32_t patience() const { return 0; }

    __device__ __forceinline__ bool lets_next_kernel_start() const { return true; }

    __device__ __forceinline__ void claim() {}
    __device__ __forceinline__ void post() {}
    __device__ __forceinline__ void retire() {}
    __device__ __forceinline__ void await_rows(const Work& /*work*/) {}

    __device__ __forceinline__ Work next() {
        const bool is_first = is_first_;
        is_first_ = false;
        const auto paired = [&](unsigned index) {
            return static_cast<int>(index) * params_.pairing + pairing().place;
        };
        const int first_step = params_.splits.first_steps[split()];
        return {.row_unit = params_.shares_b ? paired(blockIdx.y) : static_cast<int>(blockIdx.y),
                .first_panel = params_.shares_b ? static_cast<int>(blockIdx.z) : paired(blockIdx.z),
                .panels = is_first ? 1 : 0,
                .first_step = first_step,
                .steps = params_.splits.first_steps[split() + 1] - first_step,
                .serial = 0};
    }

private:
    const Params& params_;
    bool is_first_ = true;
};

/// Without a split, gives the block's tile as one Work for each slice of k, in their order.
template <class Tile>
class SlicesInTurn : public SplitK<Tile> {
public:
    __device__ __forceinline__ SlicesInTurn(const SplitParams& params, typename SplitK<Tile>::Shared& shared)
        : SplitK<Tile>(params, shared), slices_(params.slices) {}

    __device__ __forceinline__ Work next() {
        Work work = SplitK<Tile>::next();
        work.panels = slice_ < slices_.count ? 1 : 0;
        if (work) {
            work.first_step = slices_.first_steps[slice_];
            work.steps = slices_.first_steps[++slice_] - work.first_step;
        }
        return work;
    }

private:
    const Slices& slices_;
    int slice_ = 0;  // Of the next Work.
};

}  // namespace weft::detail::sm90

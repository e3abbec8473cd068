#pragma once

// The Tile and the Scheduler of a grouped product.

#include "gemm/sm90/device/schedulers.cuh"
#include "gemm/sm90/grouped/params.hpp"

namespace weft::detail::sm90 {

struct GroupedTile : WideTile {
    static __device__ __forceinline__ Piece piece(const Axes& axes, const Work& work, int index) {
        const Axis::Place rows{0, work.row_unit + work.rows.begin, work.row_unit + work.rows.end, 0, 0};
        return {rows, axes.n.locate(work.first_panel + index), work.panels - index, index == 0};
    }
};

/// An item is up to 256 rows of two panels, for a pair of blocks. The items of one group follow each other,
/// so the claiming thread walks through the groups once as its claims grow, and needs no table of them.
template <class Tile>
class GroupedTiles : public ItemClaims {
public:
    using Params = GroupedParams;

    __device__ __forceinline__ GroupedTiles(const Params& params, Shared& shared)
        : ItemClaims(params, shared), params_(params), visit_(params.is_along_k ? 0 : group_count()) {}

    __device__ __forceinline__ Pairing pairing() const { return {blocks_per_pair, 0, place(), true}; }
    __device__ __forceinline__ std::uint32_t patience() const { return 0; }
    __device__ __forceinline__ bool lets_next_kernel_start() const { return true; }

    /// Posts (the group or -1, its first row, its end, the item's number in it).
    __device__ __forceinline__ void post() {
        wait_for_previous_kernel();
        if (place() != 0) {
            return;
        }
#pragma unroll 1
        for (; visit_ < 2 * group_count() && claimed() < params_.order.items; ++visit_) {
            const bool takes_heavy = visit_ < group_count();
            const int group = takes_heavy ? visit_ : visit_ - group_count();
            const Range range = params_.groups.rows_of(group);
            const auto rows = static_cast<int>(range.size());
            const bool is_heavy = params_.is_along_k && rows > params_.heavy_rows;
            const int items = is_heavy == takes_heavy ? row_pairs(rows) * params_.column_tiles : 0;
            if (claimed() - items_before_ < items) {
                send({group, static_cast<int>(range.begin), static_cast<int>(range.end),
                      claimed() - items_before_});
                return;
            }
            items_before_ += items;
        }
        send({-1, 0, 0, 0});
    }

    __device__ __forceinline__ Work next() {
        wait_for_previous_kernel();
        const int4 item = receive();
        if (item.x < 0) {
            return {};
        }
        // Down bands of rows, so that the tiles in flight share both operands in L2.
        constexpr int band_pairs = 8;
        const int first_pair = item.w / (band_pairs * params_.column_tiles) * band_pairs;
        const int in_band = item.w - first_pair * params_.column_tiles;
        const int band = min(band_pairs, row_pairs(item.z - item.y) - first_pair);
        const int begin = (params_.is_along_k ? 0 : item.y) + (first_pair + in_band % band) * pair_rows;
        const int end = params_.is_along_k ? params_.m : item.z;
        const int first_panel = in_band / band * panels_per_tile;

        // If one block holds all the rows, each takes one panel of them instead.
        const bool splits_rows = end - begin > block_rows;
        return {.row_unit = item.x * params_.group_row_step,
                .first_panel = first_panel + (splits_rows ? 0 : place()),
                .panels = splits_rows ? min(panels_per_tile, params_.source.axes.n.units - first_panel) : 1,
                .first_step = 0,
                .steps = params_.is_along_k ? max(ceil_div(item.z - item.y, box_size), 1)
                                            : params_.terms * params_.source.axes.k.units,
                .serial = 0,
                .group = item.x,
                .rows = {begin + (splits_rows ? place() * block_rows : 0), end},
                .k = {item.y, item.z},
                .shares_b = splits_rows && !params_.gathers_b};
    }

private:
    static constexpr int pair_rows = blocks_per_pair * block_rows;

    __device__ __forceinline__ int group_count() const { return static_cast<int>(params_.groups.count); }
    __device__ __forceinline__ int row_pairs(int group_rows) const {
        return ceil_div(params_.is_along_k ? params_.m : group_rows, pair_rows);
    }

    const Params& params_;
    int visit_;  // Each group is visited twice: for the heavy ones, and then for the others.
    int items_before_ = 0;
};

}  // namespace weft::detail::sm90

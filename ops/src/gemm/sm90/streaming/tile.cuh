#pragma once

// A block's one tile. The grid is (the splits of k, the panels, the tiles of rows), and a cluster has all the
// splits of a tile.

#include "gemm/sm90/streaming/params.hpp"
#include "kernels/support/packet_access.cuh"

namespace weft::detail::sm90 {

struct StreamedTile {
    /// With a whole warp. Groups in device memory are cut into tiles one after another, and the grid has
    /// enough for any of them: a block past the last gets no rows.
    __device__ __forceinline__ explicit StreamedTile(const StreamingParams& params)
        : columns(params.n.locate(static_cast<int>(blockIdx.y))),
          first_step(params.first_steps[blockIdx.x]),
          steps(params.first_steps[blockIdx.x + 1] - first_step) {
        int index = static_cast<int>(blockIdx.z);
        Range all = params.groups.bounds;
        if (params.groups.begins != nullptr) {
            all = find_group(params, index);
        }
        first_row = static_cast<int>(all.begin) + index * params.tile_rows;
        // This leaves it in a uniform register. Else the main loops that it picks from make no use of those.
        rows = __reduce_max_sync(whole_warp, min(params.tile_rows, static_cast<int>(all.end) - first_row));
    }

    /// Which weight a math warpgroup multiplies, and from which of its rows on.
    __device__ __forceinline__ Axis::Place box(const StreamingParams& params, int warpgroup) const {
        Axis::Place place = columns;
        place.tile += params.gated ? warpgroup : 0;
        place.offset += params.gated ? 0 : warpgroup * box_size;
        return place;
    }

    Axis::Place columns;
    int first_step;
    int steps;
    int group = 0;
    int first_row = 0;
    int rows = 0;

private:
    /// Returns the rows of the group that has tile `index`, and makes that count from the group's first.
    __device__ __forceinline__ Range find_group(const StreamingParams& params, int& index) {
        const auto lane = static_cast<int>(threadIdx.x % warp_size);
        const auto count = static_cast<int>(params.groups.count);
        const int share = ceil_div(count, warp_size);
        const int end = min((lane + 1) * share, count);
        const auto tiles_of = [&](int which) {
            return ceil_div(static_cast<int>(params.groups.rows_of(which).size()), params.tile_rows);
        };
        int own = 0;
#pragma unroll 4
        for (int which = lane * share; which < end; ++which) {
            own += tiles_of(which);
        }
        int through = own;
#pragma unroll
        for (int distance = 1; distance < warp_size; distance *= 2) {
            const int before = __shfl_up_sync(whole_warp, through, distance);
            through += lane >= distance ? before : 0;
        }
        const int owner = __ffs(static_cast<int>(__ballot_sync(whole_warp, index < through))) - 1;
        if (owner < 0) {
            index = 0;
            return {};
        }
        index -= __shfl_sync(whole_warp, through - own, owner);
#pragma unroll 1
        for (group = owner * share; index >= tiles_of(group); ++group) {
            index -= tiles_of(group);
        }
        return params.groups.rows_of(group);
    }
};

}  // namespace weft::detail::sm90

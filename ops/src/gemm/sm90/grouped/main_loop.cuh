#pragma once

// The MainLoop of a grouped product. TMA cannot gather, so the whole loader warp copies such rows in packets,
// into the layout that TMA would have made.

#include "gemm/sm90/device/main_loop.cuh"
#include "gemm/sm90/device/stack_copies.cuh"
#include "gemm/sm90/grouped/params.hpp"

namespace weft::detail::sm90 {

/// A lane copies one packet of every fourth row of a box.
class RowGather {
public:
    static constexpr int rows_at_once = warp_size / 8;

    __device__ __forceinline__ explicit RowGather(const GatheredRows& rows) : rows_(rows) {}

    static __device__ __forceinline__ int first_row() { return static_cast<int>(threadIdx.x % warp_size / 8); }

    /// What copy() takes for a row. Those from `end` on are zeros.
    __device__ __forceinline__ std::uint32_t look_up(int row, int end) const {
        return row < end ? static_cast<std::uint32_t>(rows_.order[row]) : UINT32_MAX;
    }

    /// Copies the bytes from `first_byte` on of a stored row, as the lane's row of round `round`.
    __device__ __forceinline__ void copy(std::uint32_t box, int round, std::uint32_t stored, int first_byte) const {
        const int byte = first_byte + static_cast<int>(threadIdx.x % 8) * 16;
        const auto limit = static_cast<std::uint32_t>(byte < rows_.bytes ? rows_.stored_rows : 0);
        start_copy_or_zeros(
            box + swizzled_place(first_row() + round % 2 * rows_at_once, threadIdx.x % 8) + round / 2 * 8 * box_row_bytes,
            rows_.data + byte + std::uint64_t{stored} * static_cast<std::uint32_t>(rows_.stride), stored >= limit);
    }

private:
    const GatheredRows& rows_;
};

template <class T>
struct GroupedLoop : HalfLoop<T> {
    static constexpr bool loads_with_warp = true;

    static __device__ __forceinline__ void load_with_warp(const GroupedParams& params, const Work& work,
                                                          StageCursor& stages) {
        if (params.is_along_k) {
            load_along_k(params, work, stages);
        } else {
            load_by_rows(params, work, stages);
        }
    }

private:
    static __device__ __forceinline__ void load_by_rows(const GroupedParams& params, const Work& work,
                                                        StageCursor& stages) {
        const RowGather gather(params.gathered);
        const bool gathers = params.gathered.order != nullptr;
        std::array<std::uint32_t, block_rows / RowGather::rows_at_once> stored;
#pragma unroll
        for (int round = 0; round < static_cast<int>(stored.size()); ++round) {
            stored[round] = gather.look_up(work.rows.begin + RowGather::first_row() + round * RowGather::rows_at_once,
                                           gathers ? work.rows.end : 0);
        }
        const auto& source = params.source;
#pragma unroll 1
        for (int term = 0; term < params.terms; ++term) {
#pragma unroll 1
            for (int k = 0; k < source.axes.k.units * box_size; k += box_size) {
                const auto gather_a = [&](std::uint32_t own, std::uint32_t /*common*/) {
#pragma unroll
                    for (int round = 0; round < static_cast<int>(stored.size()); ++round) {
                        gather.copy(own, round, stored[round], 2 * k);
                    }
                };
                const auto a = [&](int row) { return StackedBox{&source.a[0][term], 2 * k, row, 0}; };
                const auto b = [&](int tile, int column) {
                    return source.b_k_major ? StackedBox{&source.b[term][tile], 2 * k, column, work.group}
                                            : StackedBox{&source.b[term][tile], 2 * column, k, work.group};
                };
                fill(params, work, stages, gather_a, a, b);
            }
        }
    }

    static __device__ __forceinline__ void load_along_k(const GroupedParams& params, const Work& work,
                                                        StageCursor& stages) {
        const RowGather gather(params.gathered);
        const auto lane = static_cast<int>(threadIdx.x % warp_size);
        const int looked_up_end = params.gathered.order != nullptr ? work.k.end : 0;
        const auto look_up = [&](int k) {
            return uint2{gather.look_up(k + lane, looked_up_end), gather.look_up(k + warp_size + lane, looked_up_end)};
        };
        const int first_byte = 2 * (params.gathers_b ? work.first_panel * panel_columns : work.rows.begin);
        uint2 next = look_up(work.k.begin);
#pragma unroll 1
        for (int step = 0; step < work.steps; ++step) {
            const int k = work.k.begin + step * box_size;
            const uint2 stored = next;
            next = look_up(k + box_size);
            const auto gather_rows = [&](std::uint32_t own, std::uint32_t common) {
#pragma unroll 1
                for (int panel = 0; panel < (params.gathers_b ? work.panels : 1); ++panel) {
                    const std::uint32_t boxes = params.gathers_b ? common + panel * panel_bytes : own;
#pragma unroll
                    for (int round = 0; round < box_size / RowGather::rows_at_once; ++round) {
                        const int row = round * RowGather::rows_at_once;
                        const std::uint32_t own_row = __shfl_sync(whole_warp, row < warp_size ? stored.x : stored.y,
                                                                  row % warp_size + RowGather::first_row());
#pragma unroll
                        for (int box = 0; box < boxes_per_panel; ++box) {
                            gather.copy(boxes + box * box_bytes, round, own_row,
                                        first_byte + (panel * boxes_per_panel + box) * box_row_bytes);
                        }
                    }
                }
            };
            const int rows = min(work.k.end - k, box_size);
            const auto ending = [&](const CUtensorMap& stack, int column) {
                // An empty group's box lies past the matrix's end. See GroupedParams.
                return StackedBox{&stack, 2 * column, box_size - rows, k + rows};
            };
            fill(
                params, work, stages, gather_rows, [&](int row) { return ending(params.source.a[0][0], row); },
                [&](int /*tile*/, int column) { return ending(params.source.b[0][0], column); });
        }
    }

    /// Fills one stage. a(first row) and b(tile, first column) give the boxes of what is not gathered.
    template <class Gather, class BoxOfA, class BoxOfB>
    static __device__ __forceinline__ void fill(const GroupedParams& params, const Work& work, StageCursor& stages,
                                                const Gather& gather, const BoxOfA& a, const BoxOfB& b) {
        const bool gathers = params.gathered.order != nullptr;
        const bool maps_a = !gathers || params.gathers_b;
        const std::uint32_t own = stages.own_address();
        const std::uint32_t common = stages.common_address();
        const std::uint64_t policy = cache_policy(false);
        const BarrierAt done = stages.await_room();
        if (gathers) {
            gather(own, common);
            attach_copies(done);
            __syncwarp();
        }
        if (is_elected()) {
            done.arrive_expecting((maps_a ? own_bytes : 0) + (params.gathers_b ? 0 : work.panels * panel_bytes));
            if (maps_a) {
                load_box(own, a(work.rows.begin), done, policy);
                load_box(own + box_bytes, a(work.rows.begin + box_size), done, policy);
            }
        }
        stages.advance();
        if (params.layout.common_stages < params.layout.stages) {  // As in StageCursor::fill().
            stages.await_room();
        }
        if (!params.gathers_b && is_elected()) {
            const bool gated = params.source.axes.gated;
            const auto box_of = [&](int panel, int box) {
                const int column = (work.first_panel + panel) * params.source.axes.n.unit_size;
                return b(gated ? box : 0, column + (gated ? 0 : box * box_size));
            };
#pragma unroll 1
            for (int panel = 0; panel < work.panels; ++panel) {
                const std::uint32_t room = common + panel * panel_bytes;
                if (work.shares_b) {
                    const int place = stages.pairing().place;
                    load_box_for_pair(room + place * box_bytes, box_of(panel, place), done);
                } else {
                    load_box(room, box_of(panel, 0), done, policy);
                    load_box(room + box_bytes, box_of(panel, 1), done, policy);
                }
            }
        }
        __syncwarp();
    }
};

}  // namespace weft::detail::sm90

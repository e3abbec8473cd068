#pragma once

// The MainLoop of a grouped product.

#include "gemm/sm90/device/main_loop.cuh"
#include "gemm/sm90/grouped/params.hpp"
#include "gemm/sm90/grouped/row_gather.cuh"

namespace weft::detail::sm90 {

/// Starts the TMA copies of a Work, step after step, with one thread. Each operand takes up to two.
template <bool AlongK>
class GroupedCopies {
public:
    __device__ __forceinline__ GroupedCopies(const GroupedParams& params, const Work& work, int term,
                                             int place)
        : a_(&params.source.a[0][term]),
          first_row_(work.rows.begin),
          group_(work.group),
          b_k_major_(params.source.b_k_major),
          shares_b_(work.shares_b),
          has_second_b_(!work.shares_b || work.panels == panels_per_tile),
          first_room_(work.shares_b ? place * box_bytes : 0),
          k_(AlongK ? work.k.begin : 0),
          skipped_(AlongK ? work.steps * box_size - (work.k.end - work.k.begin) : 0) {
        const Axes& axes = params.source.axes;
#pragma unroll
        for (int i = 0; i < 2; ++i) {  // A box of each panel for the pair, or both boxes of its one panel.
            const int box = shares_b_ ? place : i;
            b_[i] = &params.source.b[term][axes.gated ? box : 0];
            columns_[i] = (work.first_panel + (shares_b_ ? i : 0)) * axes.n.unit_size +
                          (axes.gated ? 0 : box * box_size);
        }
    }

    __device__ __forceinline__ void load_a(std::uint32_t room, BarrierAt done) const {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int row = first_row_ + i * box_size;
            load_box(room + i * box_bytes, AlongK ? along_k(a_, row) : StackedBox{a_, 2 * k_, row, 0}, done);
        }
    }

    __device__ __forceinline__ void load_b(std::uint32_t room, BarrierAt done) const {
        if (!shares_b_) {
            load_box(room, box_of_b(0), done);
            load_box(room + box_bytes, box_of_b(1), done);
            return;
        }
        load_box_for_pair(room + first_room_, box_of_b(0), done);
        if (has_second_b_) {
            load_box_for_pair(room + first_room_ + panel_bytes, box_of_b(1), done);
        }
    }

    __device__ __forceinline__ void advance() {
        k_ += box_size - skipped_;
        skipped_ = 0;
    }

private:
    /// See GroupedParams.
    __device__ __forceinline__ StackedBox along_k(const CUtensorMap* stack, int column) const {
        return {stack, 2 * column, -skipped_, k_};
    }

    __device__ __forceinline__ StackedBox box_of_b(int i) const {
        return AlongK ? along_k(b_[i], columns_[i])
                      : StackedBox{b_[i], 2 * (b_k_major_ ? k_ : columns_[i]), b_k_major_ ? columns_[i] : k_,
                                   group_};
    }

    const CUtensorMap* a_;
    std::array<const CUtensorMap*, 2> b_;
    std::array<int, 2> columns_;
    int first_row_;
    int group_;
    bool b_k_major_;
    bool shares_b_;
    bool has_second_b_;
    std::uint32_t first_room_;
    int k_;
    int skipped_;  // The zeros before the first step's rows.
};

template <class T>
struct GroupedLoop : HalfLoop<T> {
    static constexpr bool loads_with_warp = true;

    /// Unless something is gathered, only the elected lane's cursor moves.
    template <class AfterStep>
    static __device__ __forceinline__ void load_with_warp(const GroupedParams& params, const Work& work,
                                                          StageCursor& stages, const AfterStep& after_step) {
        const GatheredRows& rows = params.gathered;
        if (rows.order == nullptr) {
            if (is_elected()) {
                visit_flag(params.is_along_k, [&](auto along_k) __attribute__((always_inline)) {
                    load_mapped<decltype(along_k)::value>(params, work, stages, after_step);
                });
            }
        } else if (!params.is_along_k) {
            load_gathered<false, false>(params, work, stages, after_step, GatherAcross(rows, work));
        } else if (const int first = work.k.end - work.steps * box_size; params.gathers_b) {
            load_gathered<true, true>(params, work, stages, after_step,
                                      GatherDown<panels_per_tile * boxes_per_panel>(
                                          rows, work.k, first, work.first_panel * panel_columns));
        } else {
            load_gathered<true, false>(params, work, stages, after_step,
                                       GatherDown<boxes_per_panel>(rows, work.k, first, work.rows.begin));
        }
    }

private:
    template <bool AlongK, class AfterStep>
    static __device__ __forceinline__ void load_mapped(const GroupedParams& params, const Work& work,
                                                       StageCursor& stages, const AfterStep& after_step) {
        const int steps = AlongK ? work.steps : params.source.axes.k.units;
#pragma unroll 1
        for (int term = 0; term < params.terms; ++term) {
            GroupedCopies<AlongK> copies(params, work, term, stages.pairing().place);
#pragma unroll 1
            for (int step = 0; step < steps; ++step, copies.advance()) {
                stages.fill(
                    own_bytes + work.panels * panel_bytes,
                    [&](std::uint32_t room, BarrierAt done) { copies.load_a(room, done); },
                    [&](std::uint32_t room, BarrierAt done) { copies.load_b(room, done); });
                after_step();
            }
        }
    }

    template <bool AlongK, bool GathersB, class AfterStep, class Gather>
    static __device__ __forceinline__ void load_gathered(const GroupedParams& params, const Work& work,
                                                         StageCursor& stages, const AfterStep& after_step,
                                                         Gather gather) {
        GroupedCopies<AlongK> copies(params, work, 0, stages.pairing().place);
#pragma unroll 1
        for (int step = 0; step < work.steps; ++step, copies.advance()) {
            const std::uint32_t own = stages.own_address();
            const std::uint32_t common = stages.common_address();
            const BarrierAt done = stages.await_room();
            __syncwarp();
            gather(own, common);
            attach_copies({__shfl_sync(whole_warp, done.address, 0)});
            stages.advance();
            if (!AlongK &&
                params.layout.common_stages < params.layout.stages) {  // As in StageCursor::fill().
                stages.await_room();
            }
            __syncwarp();
            if (is_elected()) {
                done.arrive_expecting(GathersB ? own_bytes : work.panels * panel_bytes);
                if constexpr (GathersB) {
                    copies.load_a(own, done);
                } else {
                    copies.load_b(common, done);
                }
                after_step();
            }
        }
    }
};

}  // namespace weft::detail::sm90

#pragma once

#include "gemm/sm90/epilogues/handed_over.cuh"

namespace weft::detail::sm90 {

/// For an f32 d, or addends that cannot come through the stages. The sums are handed over unrounded.
struct AddEpilogue : HandedOver<usual_epilogue_registers, /*Rounded=*/false> {
    template <class Kernel>
    static __device__ __forceinline__ void finish(const PersistentParams& params,
                                                  typename Kernel::Shared& shared,
                                                  typename Kernel::Scheduler& scheduler) {
        FoldedColumnSums<typename Kernel::Element> column_sums(params, shared.epilogue.column_sums);
        for_each_piece<Kernel>(
            params, shared, scheduler, [&](const Work& work) { column_sums.sum_strips(work.serial); },
            [&](const Piece& piece, HandoverReader& sums) { finish_piece(params, piece, sums); });
    }

private:
    static constexpr int batch = 4;
    using Batch = std::array<Packet, batch>;

    static __device__ __forceinline__ void finish_piece(const PersistentParams& params, const Piece& piece,
                                                        HandoverReader& sums) {
        const OutputTile& tile = params.outputs[piece.rows.tile][piece.columns.tile];
        sums.wait();
        if (piece.is_first && tile.residual) {
            prefetch_panels(tile.residual, piece);
        }
        if (piece.is_first && params.accumulate) {
            prefetch_panels(tile.d, piece);
        }
#pragma unroll 1
        for (int box = 0; box < boxes_per_panel; ++box) {
            const auto sweep = sweep_of<BoxSweep>(piece, box);
            sums.wait();
#pragma unroll 1
            for (int step = 0; step < BoxSweep::steps; step += batch) {
                Batch packets;
#pragma unroll
                for (int i = 0; i < batch; ++i) {
                    packets[i] = sums.unrounded(sweep, step + i);
                }
                if (step + batch >= BoxSweep::steps) {
                    sums.release();
                }
                if (tile.residual) {
                    add(packets, tile.residual, sweep, step);
                }
                if (params.accumulate) {
                    add(packets, tile.d, sweep, step);
                }
                store(packets, tile.d, sweep, step);
            }
        }
    }

    static __device__ __forceinline__ void add(Batch& packets, const MatrixRef& addend, const BoxSweep& sweep,
                                               int step) {
        visit_compute_type(addend.dtype, [&](auto type) {
            using Access = PackedAccess<decltype(type)>;
            std::array<typename Access::Raw, batch> addends{};
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (sweep.has(step + i)) {
                    addends[i] = Access::load(addend, sweep.at(step + i));
                }
            }
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                add_to(packets[i], Access::widen(addends[i]));
            }
        });
    }

    static __device__ __forceinline__ void store(const Batch& packets, const MatrixRef& d,
                                                 const BoxSweep& sweep, int step) {
        visit_compute_type(d.dtype, [&](auto type) {
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (sweep.has(step + i)) {
                    PackedAccess<decltype(type)>::store(d, sweep.at(step + i), packets[i]);
                }
            }
        });
    }
};

}  // namespace weft::detail::sm90

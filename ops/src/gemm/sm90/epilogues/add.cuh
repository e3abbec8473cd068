#pragma once

#include "gemm/sm90/epilogues/handed_over.cuh"
#include "gemm/sm90/epilogues/quad_sweep.cuh"

namespace weft::detail::sm90 {

/// For an f32 d, or addends that cannot come through the stages. The sums are handed over unrounded.
struct AddEpilogue : HandedOver<120, /*Rounded=*/false> {
    template <class Kernel>
    static __device__ __forceinline__ void finish(const PersistentParams& params,
                                                  typename Kernel::Shared& shared,
                                                  typename Kernel::Scheduler& scheduler) {
        FoldedColumnSums<typename Kernel::Element> column_sums(params, shared.epilogue.column_sums);
        for_each_piece<Kernel>(
            params, shared, scheduler, [&](const Work& work) { column_sums.sum_strips(work.serial); },
            [&](const Piece& piece, HandoverReader& sums) {
                finish_piece(params, piece, shared.epilogue.handover, sums);
            });
    }

private:
    static constexpr int batch = 4;
    using Batch = std::array<Packet, batch>;

    static __device__ __forceinline__ void finish_piece(const PersistentParams& params, const Piece& piece,
                                                        const Handover& handover, HandoverReader& sums) {
        const OutputTile& tile = params.outputs[piece.rows.tile][piece.columns.tile];
        if (!tile.residual && tile.d.dtype == DType::f32) {
            finish_without_loads(params.accumulate, tile.d, piece, handover, sums);
            return;
        }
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

    /// For an f32 d. The math warps stand still until the second box of a Work has been read, so a box goes
    /// into registers whole, and L2 does the adding. Each element gets one addition, so the result is the
    /// same on every run. Prefetching d was measured to be slower.
    static __device__ __forceinline__ void finish_without_loads(bool accumulate, const MatrixRef& d,
                                                                const Piece& piece, const Handover& handover,
                                                                HandoverReader& sums) {
        const QuadSweep sweep(piece);
#pragma unroll 1
        for (int box = 0; box < boxes_per_panel; ++box) {
            std::array<float4, QuadSweep::steps> quads;
            sums.wait();
#pragma unroll
            for (int step = 0; step < QuadSweep::steps; ++step) {
                quads[step] = sweep.read(handover, step);
            }
            sums.release();
            QuadCursor cursor(d, sweep, box);
            const int rows = sweep.rows_in(box);
            visit_flag(accumulate, [&](auto adds) {
#pragma unroll
                for (int step = 0; step < QuadSweep::steps; ++step) {
                    adds ? cursor.add(step, rows, quads[step]) : cursor.store(step, rows, quads[step]);
                    cursor.advance();
                }
            });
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

#pragma once

#include "gemm/sm90/epilogues/handed_over.cuh"

namespace weft::detail::sm90 {

/// Copies to registers ahead of its stores, so as to release the Handover early.
template <class T>
__device__ __forceinline__ void store_piece(const MatrixRef& d, const Piece& piece, HandoverReader& sums) {
    constexpr int batch = PanelSweep::steps / 2;
    const auto sweep = sweep_of<PanelSweep>(piece);
    const SweptMatrix<PackedAccess<T>, PanelSweep> output(d, sweep);
    sums.wait();
#pragma unroll
    for (int step = 0; step < PanelSweep::steps; step += batch) {
        std::array<uint4, batch> packets;
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            packets[i] = sums.rounded(sweep, step + i);
        }
        if (step + batch >= PanelSweep::steps) {
            sums.release();
        }
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            if (sweep.has(step + i)) {
                *output.address(step + i) = packets[i];
            }
        }
    }
}

/// d has the operands' type, and the math warps add all that there is to add. With fewer registers
/// it takes no column sums.
template <int Registers = usual_epilogue_registers>
struct StoreEpilogue : HandedOver<Registers, /*Rounded=*/true, /*TakesAddend=*/true> {
    template <class Kernel>
    static __device__ __forceinline__ void finish(const PersistentParams& params,
                                                  typename Kernel::Shared& shared,
                                                  typename Kernel::Scheduler& scheduler) {
        using T = typename Kernel::Element;
        FoldedColumnSums<T> column_sums(params, shared.epilogue.column_sums);
        for_each_piece<Kernel>(
            params, shared, scheduler,
            [&](const Work& work) {
                if constexpr (Registers == usual_epilogue_registers) {
                    column_sums.sum_strips(work.serial);
                }
            },
            [&](const Piece& piece, HandoverReader& sums) {
                store_piece<T>(params.outputs[piece.rows.tile][piece.columns.tile].d, piece, sums);
            });
    }
};

}  // namespace weft::detail::sm90

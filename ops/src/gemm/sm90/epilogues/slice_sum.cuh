#pragma once

#include "gemm/sm90/epilogues/handed_over.cuh"

namespace weft::detail::sm90 {

/// For ClaimedSlices. The math warps round each slice's sums as they would a tile's, and the epilogue warps
/// add them up. Registers and shared memory are full, so the running totals lie in global memory, where each
/// thread reads back only what it wrote itself.
struct SliceSumEpilogue : HandedOver<usual_epilogue_registers> {
    template <class Kernel>
    static __device__ __forceinline__ void finish(const PersistentParams& params,
                                                  typename Kernel::Shared& shared,
                                                  typename Kernel::Scheduler& scheduler) {
        int slice = 0;
        for_each_piece<Kernel>(
            params, shared, scheduler, [&](const Work& work) { slice = work.serial; },
            [&](const Piece& piece, HandoverReader& sums) {
                add_piece<typename Kernel::Element>(params, piece, slice, sums);
            });
    }

private:
    static constexpr int threads = epilogue_warps * warp_size;
    static constexpr int batch = 6;
    static_assert(PanelSweep::steps * threads * packet_size == totals_per_panel);

    /// A thread's packets of a piece. Each half of one lies beside those of the other threads.
    class Totals {
    public:
        __device__ __forceinline__ Totals(float* all, const Piece& piece)
            : first_(reinterpret_cast<float4*>(
                         all + (blockIdx.x * panels_per_tile + (piece.is_first ? 0 : 1)) * totals_per_panel) +
                     threadIdx.x) {}

        __device__ __forceinline__ Packet load(int step) const {
            return PackedAccess<float>::widen({__ldcg(half(step, 0)), __ldcg(half(step, 1))});
        }

        __device__ __forceinline__ void store(int step, const Packet& values) const {
            const auto [low, high] = PackedAccess<float>::narrow(values);
            *half(step, 0) = low;
            *half(step, 1) = high;
        }

    private:
        __device__ __forceinline__ float4* half(int step, int which) const {
            return first_ + (2 * step + which) * threads;
        }

        float4* first_;
    };

    template <class T>
    static __device__ __forceinline__ void add_piece(const PersistentParams& params, const Piece& piece,
                                                     int slice, HandoverReader& sums) {
        const OutputTile& tile = params.outputs[0][0];
        const auto sweep = sweep_of<PanelSweep>(piece);
        const Totals totals(params.totals, piece);
        const SweptMatrix<PackedAccess<T>, PanelSweep> residual(tile.residual, sweep);
        const SweptMatrix<PackedAccess<T>, PanelSweep> output(tile.d, sweep);
        const bool is_last = slice + 1 == params.slices.count;
        const bool adds_bias = is_last && tile.bias && sweep.has(0);
        const bool adds_residual = is_last && tile.residual;
        const Packet bias = adds_bias ? load_packet(tile.bias, sweep.at(0)) : Packet{};
#pragma unroll 1
        for (int first = 0; first < PanelSweep::steps; first += batch) {
            std::array<Packet, batch> packets;
            std::array<uint4, batch> residuals{};
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                packets[i] = filled_packet(params.slices.zero);
                if (slice > 0 && sweep.has(first + i)) {
                    packets[i] = totals.load(first + i);
                }
                if (adds_residual && sweep.has(first + i)) {
                    residuals[i] = residual.load(first + i);
                }
            }
            if (first == 0) {  // The first loads are under way by now.
                sums.wait();
            }
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                add_to(packets[i], unpack<T>(sums.rounded(sweep, first + i)));
            }
            if (first + batch >= PanelSweep::steps) {
                sums.release();
            }
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (is_last) {
                    if (adds_bias) {
                        add_to(packets[i], bias);
                    }
                    if (adds_residual) {
                        add_to(packets[i], unpack<T>(residuals[i]));
                    }
                    output.store(first + i, packets[i], sweep.has(first + i));
                } else if (sweep.has(first + i)) {
                    totals.store(first + i, packets[i]);
                }
            }
        }
    }
};

}  // namespace weft::detail::sm90

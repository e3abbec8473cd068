#pragma once

#include "gemm/sm90/epilogues/activation_packet.cuh"
#include "gemm/sm90/epilogues/handed_over.cuh"

namespace weft::detail::sm90 {

/// An ActivationEpilogue. When gated, a panel's first box is z and its second the gate.
template <int Registers = usual_epilogue_registers>
struct ForwardEpilogue : HandedOver<Registers> {
    template <class Kernel>
    static __device__ __forceinline__ void finish(const typename Kernel::Params& params,
                                                  typename Kernel::Shared& shared,
                                                  typename Kernel::Scheduler& scheduler) {
        using T = typename Kernel::Element;
        visit_for_epilogue<T>(params.epilogue_activation(), [&](const auto& activate) {
            for_each_piece<Kernel>(
                params, shared, scheduler, [](const Work&) {},
                [&](const Piece& piece, HandoverReader& sums) {
                    finish_piece<T>(params, activate, piece, sums);
                });
        });
    }

private:
    template <class T, class Activate>
    static __device__ __forceinline__ void finish_piece(const PersistentParams& params,
                                                        const Activate& activate, const Piece& piece,
                                                        HandoverReader& sums) {
        using AnySweep = std::conditional_t<Activate::has_gate, BoxSweep, PanelSweep>;
        constexpr int batch = Registers < usual_epilogue_registers ? 3 : 4;
        static_assert(AnySweep::steps % batch != 0);
        const auto sweep = sweep_of<AnySweep>(piece);
        using Swept = SweptMatrix<PackedAccess<T>, AnySweep>;
        const Swept saved_z(params.forward.z, sweep);
        const Swept saved_gate(params.forward.gate, sweep);
        const Swept output(params.forward.output, sweep);

        const int steps =
            ceil_div(min(max(piece.rows.end - piece.rows.offset, 1), block_rows), AnySweep::rows_per_step);
        sums.wait();
#pragma unroll 1
        for (int first = 0; first < steps; first += batch) {
            std::array<uint4, batch> z;
            std::array<uint4, batch> gate;
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                z[i] = sums.rounded(sweep, first + i);
                gate[i] = Activate::has_gate ? sums.rounded(sweep, first + i, 1) : z[i];
            }
            if (first + batch >= steps) {
                sums.release();
            }
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                const int step = first + i;
                if (i < AnySweep::steps % batch || first + batch < AnySweep::steps) {
                    store_activation<T>(activate, params.forward,
                                        {saved_z.address(step), saved_gate.address(step),
                                         output.address(step), params.streams_output},
                                        z[i], gate[i], sweep.has(step));
                }
            }
        }
    }
};

}  // namespace weft::detail::sm90

#pragma once

// The gradient of an activation whose output was multiplied by a weight for each row, as in GroupedEpilogue.

#include "gemm/sm90/epilogues/gradient.cuh"
#include "gemm/sm90/grouped/params.hpp"

namespace weft::detail::sm90 {

/// A value for each step of a sweep. The lanes of a row share them out, since a loop cannot index registers.
using StepValues = std::array<float, 2>;

template <class T, class Activate, class AnySweep>
class WeightedGradientSweep {
public:
    __device__ __forceinline__ WeightedGradientSweep(const GradientMatrices& matrices,
                                                     const Activate& activate, const AnySweep& sweep,
                                                     const StepValues& weights, StepValues& shares)
        : activate_(activate),
          sweep_(sweep),
          z_gradient_(matrices.z_gradient, sweep),
          gate_gradient_(matrices.gate_gradient, sweep),
          output_(matrices.output, sweep),
          rebuilds_(static_cast<bool>(matrices.output)),
          weights_(weights),
          shares_(shares) {}

    __device__ __forceinline__ void apply(int step, uint4 product,
                                          const SavedPacket<PackedAccess<T>>& saved) {
        const float weight =
            __shfl_sync(whole_warp, step < lanes ? weights_[0] : weights_[1], step % lanes, lanes);
        Packet values = unpack<T>(product);
        Packet z = unpack<T>(saved.z);
        Packet gate = unpack<T>(saved.gate);
        float share = 0;
#pragma unroll
        for (int i = 0; i < packet_size; ++i) {
            const ActivationGradients f = activate_.slopes(z[i], gate[i]);
            const float weighted = weight * values[i];
            share += values[i] * f.output;
            z[i] = weighted * f.z;
            gate[i] = weighted * f.gate;
            values[i] = weight * f.output;
        }
        const bool inside = sweep_.has(step);
        z_gradient_.store(step, z, inside);
        if constexpr (Activate::has_gate) {
            gate_gradient_.store(step, gate, inside);
        }
        output_.store(step, values, inside && rebuilds_);

        share = inside ? share : 0.0F;
#pragma unroll
        for (int distance = 1; distance < lanes; distance *= 2) {
            share += __shfl_xor_sync(whole_warp, share, distance);
        }
        shares_[0] += step == sweep_.packet ? share : 0.0F;
        shares_[1] += step == sweep_.packet + lanes ? share : 0.0F;
    }

private:
    static constexpr int lanes = AnySweep::lanes_per_row;
    static_assert(AnySweep::steps <= 2 * lanes);

    const Activate& activate_;
    const AnySweep& sweep_;
    SweptMatrix<PackedAccess<T>, AnySweep> z_gradient_, gate_gradient_, output_;
    bool rebuilds_;
    const StepValues& weights_;
    StepValues& shares_;
};

/// The finisher for GradientSweeps. A piece is one part of the gradients of its rows' weights.
template <class T, class Activate>
struct WeightedGradients {
    static_assert(columns_per_part == panel_columns);

    template <class AnySweep, class Run>
    __device__ __forceinline__ void finish(const Piece& piece, int box, const AnySweep& sweep,
                                           const Run& run) {
        const int end = min(piece.rows.end, piece.rows.offset + block_rows);
        const auto row_of = [&](int which) {
            return piece.rows.offset + sweep.row_in_block(sweep.packet + which * AnySweep::lanes_per_row);
        };
#pragma unroll
        for (int which = 0; which < 2 && box == 0; ++which) {
            weights[which] = params.row_weights && row_of(which) < end
                                 ? *params.row_weights.template address<float>(row_of(which), 0)
                                 : 1.0F;
            shares[which] = 0;
        }
        WeightedGradientSweep<T, Activate, AnySweep> gradient(params.backward, activate, sweep, weights,
                                                              shares);
        run(gradient);
        const bool is_last = (box + 1) * AnySweep::columns == panel_columns;
        const MatrixRef& parts = params.weight_gradient_parts;
#pragma unroll
        for (int which = 0; which < 2; ++which) {
            if (is_last && parts && row_of(which) < end && piece.columns.offset < piece.columns.end) {
                *parts.address<float>(row_of(which), piece.columns.offset / columns_per_part) = shares[which];
            }
        }
    }

    const GroupedParams& params;
    Activate activate;
    StepValues weights{};
    StepValues shares{};
};

struct WeightedGradientEpilogue : HandedOver<usual_epilogue_registers> {
    template <class Kernel>
    static __device__ __forceinline__ void finish(const GroupedParams& params,
                                                  typename Kernel::Shared& shared,
                                                  typename Kernel::Scheduler& scheduler) {
        using T = typename Kernel::Element;
        visit_for_epilogue<T>(params.expert_activation, [&](auto activate) {
            using Activate = decltype(activate);
            GradientSweeps<Kernel, Activate::has_gate>(params, shared)
                .run(scheduler, WeightedGradients<T, Activate>{params, activate});
        });
    }
};

}  // namespace weft::detail::sm90

#pragma once

#include "cuda/flags.cuh"
#include "gemm/sm90/epilogues/store.cuh"

namespace weft::detail::sm90 {

/// One piece of a ScatterEpilogue.
template <class T>
struct Scatter {
    static __device__ __forceinline__ void run(const PersistentParams& params, const Piece& piece,
                                               HandoverReader& sums) {
        const FlagParams::Segment& segment = params.flags.segments[piece.rows.part];
        if (!segment.destination) {
            sum(params.flags, piece, sums);
            return;
        }
        store_piece<T>(segment.destination, piece, sums);
        if (segment.signal != nullptr && piece.panels_left == 1 && piece.rows.offset < piece.rows.end) {
            count_stored(params, piece, segment);
        }
    }

    /// Each warp counts a Work's panels, and the last one of the segment raises its flag.
    static __device__ __forceinline__ void count_stored(const PersistentParams& params, const Piece& piece,
                                                        const FlagParams::Segment& segment) {
        __syncwarp();
        if (threadIdx.x % warp_size == 0) {
            const Axes& axes = params.source.axes;
            const int blocks = ceil_div(piece.rows.end - axes.m.begins[piece.rows.part], block_rows);
            const std::uint32_t panels = piece.is_first ? 1 : panels_per_tile;
            if (add_and_publish(segment.counter, panels) + panels ==
                static_cast<std::uint32_t>(blocks * axes.n.units * epilogue_warps)) {
                *segment.counter = 0;
                raise_flag(segment.signal, *params.flags.epoch);
            }
        }
    }

    static __device__ __forceinline__ void sum(const FlagParams& flags, const Piece& piece,
                                               HandoverReader& sums) {
        constexpr int batch = 2;
        if (piece.is_first) {
            await_partials(flags);
        }
        sums.wait();
        const auto sweep = sweep_of<PanelSweep>(piece);
#pragma unroll 1
        for (int step = 0; sweep.has(step); step += batch) {
            std::array<std::array<uint4, most_segments>, batch> partials{};
#pragma unroll
            for (int i = 0; i < batch; ++i) {
#pragma unroll
                for (int rank = 0; rank < most_segments; ++rank) {
                    const MatrixRef& slot = flags.partials[rank].slot;
                    if (rank < flags.partial_count && sweep.has(step + i)) {
                        partials[i][rank] = slot ? __ldcg(PackedAccess<T>::address(slot, sweep.at(step + i)))
                                                 : sums.rounded(sweep, step + i);
                    }
                }
            }
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (sweep.has(step + i)) {
                    store_total(flags, sweep.at(step + i), partials[i]);
                }
            }
        }
        sums.release();
    }

    static __device__ __forceinline__ void await_partials(const FlagParams& flags) {
        const int lane = static_cast<int>(threadIdx.x % warp_size);
        if (lane < flags.partial_count && flags.partials[lane].arrival != nullptr) {
            await_flag(flags.partials[lane].arrival, *flags.epoch, flags.limit);
        }
        __syncwarp();
    }

    static __device__ __forceinline__ void store_total(const FlagParams& flags, PacketPosition at,
                                                       const std::array<uint4, most_segments>& partials) {
        Packet total = unpack<T>(partials[0]);
#pragma unroll
        for (int rank = 1; rank < most_segments; ++rank) {
            if (rank < flags.partial_count) {
                add_to(total, unpack<T>(partials[rank]));
            }
        }
        at.count = packet_size;  // Tells the compiler that rows are whole packets.
        if (flags.bias) {
            add_to(total, load_packet(flags.bias, at));
        }
        if (flags.residual) {
            add_to(total, load_packet(flags.residual, at));
        }
        store_packet(flags.total, at, total);
    }
};

/// GEMM + reduce-scatter. Other ranks' rows are stored to their slots and flagged. This rank's come last in
/// the TileOrder, so that a block has sent all it owes before it waits; they are summed with what the others
/// sent.
struct ScatterEpilogue : HandedOver<usual_epilogue_registers> {
    template <class Kernel>
    static __device__ __forceinline__ void finish(const PersistentParams& params,
                                                  typename Kernel::Shared& shared,
                                                  typename Kernel::Scheduler& scheduler) {
        for_each_piece<Kernel>(
            params, shared, scheduler, [](const Work&) {},
            [&](const Piece& piece, HandoverReader& sums) {
                Scatter<typename Kernel::Element>::run(params, piece, sums);
            });
    }
};

}  // namespace weft::detail::sm90

#pragma once

// How a cluster that has split k adds up a swapped tile. Each block leaves its partial sums where its stages
// were. It then takes its share of the tile's rows, reads them from all splits through distributed shared
// memory, and adds them in the order of k. The math warps run all of it, and are the block's first.

#include "gemm/sm90/device/ptx.cuh"
#include "gemm/sm90/epilogues/activation_packet.cuh"
#include "gemm/sm90/tile_source.hpp"

namespace weft::detail::sm90 {

/// A block's share of a tile.
struct SummedRows {
    int tile_row;  ///< The tile's first in the matrix.
    int begin;     ///< In the tile.
    int end;
    Axis::Place columns;
    int splits;
    int group = 0;  ///< The row of the bias.
    /// Split s is block first_block + s * block_step of the cluster.
    int first_block = 0;
    int block_step = 1;
    float zero = 0;  ///< As in Slices.
};

class PartialSums {
public:
    __device__ __forceinline__ explicit PartialSums(std::byte* stages)
        : memory_(reinterpret_cast<float*>(stages)) {}

    template <std::size_t Count>
    __device__ __forceinline__ void store(const std::array<float, Count>& sums) {
        const int lane = static_cast<int>(threadIdx.x) % warp_size;
        const int row = lane % 4 * 2;
        const int packet = static_cast<int>(threadIdx.x) / warp_size * 2;
        const std::array<float*, 2> firsts{memory_ + place(row, packet, lane / 16) + lane / 4 % 4,
                                           memory_ + place(row, packet + 1, lane / 16) + lane / 4 % 4};
        sync_warps<math_warps>();  // The other warpgroup may still be reading the stages.
#pragma unroll
        for (std::size_t i = 0; i < Count; ++i) {
            firsts[i / 2 % 2][(i / 4 * 8 + i % 2) * panel_columns] = sums[i];
        }
    }

    /// Calls finish() while the sums of all the cluster's blocks can be read.
    template <class Finish>
    __device__ __forceinline__ void share(const Finish& finish) const {
        cluster_arrive_with_shared_writes();
        cluster_wait();
        finish();
        cluster_arrive_relaxed();  // No block may exit while another reads its sums.
        cluster_wait();
    }

    template <class T>
    __device__ __forceinline__ void finish_linear(const SummedRows& rows, const OutputTile& tile,
                                                  bool accumulate) const {
        for_each_packet<1>(rows, [&](PacketPosition at, std::array<Packet, 1>& sums) {
            add_if_present(sums[0], tile.bias, {rows.group, at.column, at.count});
            add_if_present(sums[0], tile.residual, at);
            if (accumulate) {
                add_to(sums[0], load_packet(tile.d, at));
            }
            if (tile.d.dtype == DType::f32) {
                PackedAccess<float>::store(tile.d, at, sums[0]);
            } else {
                PackedAccess<T>::store(tile.d, at, sums[0]);
            }
        });
    }

    template <class T, class Activate>
    __device__ __forceinline__ void finish_activation(const SummedRows& rows, const OutputRow& outputs,
                                                      const ActivationMatrices& matrices,
                                                      const Activate& activate) const {
        constexpr int boxes = Activate::has_gate ? 2 : 1;
        for_each_packet<boxes>(rows, [&](PacketPosition at, std::array<Packet, boxes>& sums) {
#pragma unroll
            for (int box = 0; box < boxes; ++box) {
                add_if_present(sums[box], outputs[box].bias, {rows.group, at.column, at.count});
            }
            const ActivationAddresses to{PackedAccess<T>::address(matrices.z, at),
                                         PackedAccess<T>::address(matrices.gate, at),
                                         PackedAccess<T>::address(matrices.output, at)};
            store_activation<T>(activate, matrices, to, pack<T>(sums[0]), pack<T>(sums[boxes - 1]), true);
        });
    }

private:
    /// Where four of a row's sums are, in floats. `half` picks those of a packet. Whole lines of 128 bytes
    /// hold the same half of neighbouring packets, since a read from another block is slow unless it fills
    /// its lines. Within a line they are permuted, so that a warp's stores meet all banks.
    static __device__ __forceinline__ int place(int row, int packet, int half) {
        return row * panel_columns + half * (panel_columns / 2) + (packet ^ (row & 6) ^ half) * 4;
    }

    static __device__ __forceinline__ void add_if_present(Packet& sum, const MatrixRef& addend,
                                                          PacketPosition at) {
        if (addend) {
            add_to(sum, load_packet(addend, at));
        }
    }

    /// Calls finish(position, sums) for this thread's packets. `sums` has the packet of each of `Boxes`
    /// boxes, or with one, of the whole panel. Several rows' loads are in flight together.
    template <int Boxes, class Finish>
    __device__ __forceinline__ void for_each_packet(const SummedRows& rows, const Finish& finish) const {
        constexpr int batch = 2;
        constexpr int packets_per_row = panel_columns / Boxes / packet_size;
        constexpr int rows_per_step = math_warps * warp_size / packets_per_row;
        const int column = static_cast<int>(threadIdx.x) % packets_per_row * packet_size;
        const int end = rows.columns.offset + column < rows.columns.end ? rows.end : 0;
#pragma unroll 1
        for (int row = rows.begin + static_cast<int>(threadIdx.x) / packets_per_row; row < end;
             row += batch * rows_per_step) {
            std::array<std::array<Packet, Boxes>, batch> sums;
#pragma unroll
            for (int i = 0; i < batch * Boxes; ++i) {
                sums[i / Boxes][i % Boxes] = filled_packet(rows.zero);
            }
#pragma unroll 2
            for (int split = 0; split < rows.splits; ++split) {
                const auto* of_split = static_cast<const float*>(
                    __cluster_map_shared_rank(memory_, rows.first_block + split * rows.block_step));
#pragma unroll
                for (int i = 0; i < batch; ++i) {
#pragma unroll
                    for (int box = 0; box < Boxes; ++box) {
                        if (i == 0 || row + i * rows_per_step < end) {
                            const auto half = [&](int which) {
                                return *reinterpret_cast<const float4*>(
                                    of_split + place(row + i * rows_per_step,
                                                     (box * box_size + column) / packet_size, which));
                            };
                            add_to(sums[i][box], PackedAccess<float>::widen({half(0), half(1)}));
                        }
                    }
                }
            }
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (i == 0 || row + i * rows_per_step < end) {
                    finish(PacketPosition{rows.tile_row + row + i * rows_per_step,
                                          rows.columns.offset + column, packet_size},
                           sums[i]);
                }
            }
        }
    }

    float* memory_;
};

}  // namespace weft::detail::sm90

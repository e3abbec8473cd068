#pragma once

// The activation epilogues on packets and blocks. The element-wise kernels feed them products from global
// memory, and the Hopper kernels from shared memory.

#include "cuda/elementwise.hpp"
#include "cuda/packet_access.cuh"
#include "gemm/activation_math.hpp"
#include "gemm/epilogue_matrices.hpp"

namespace weft::detail {

template <Activation Kind>
__device__ __forceinline__ Packet activate_packet(const Packet& z, const Packet& gate) {
    Packet output;
#pragma unroll
    for (int i = 0; i < packet_size; ++i) {
        output[i] = activation_output<Kind>(z[i], gate[i]);
    }
    return output;
}

/// One lane's path through a block of `Rows` x `Columns` that `Warps` warps share. In each step the warps
/// cover a few whole rows, so a lane stays with the columns of one packet.
template <int Rows, int Columns, int Warps>
struct Sweep {
    static constexpr int lanes_per_row = Columns / packet_size;
    static constexpr int rows_per_step = Warps * warp_size / lanes_per_row;
    static constexpr int steps = ceil_div(Rows, rows_per_step);

    /// The block has its corner at (row, column) of a matrix, and may lie partly or wholly outside it.
    /// `thread` counts over the warps.
    __device__ __forceinline__ Sweep(PacketGrid matrix, std::int64_t row, std::int64_t column,
                                     unsigned thread)
        : packet(static_cast<int>(thread % lanes_per_row)),
          first_row(static_cast<int>(thread / lanes_per_row)),
          first(matrix.at(row + first_row, column + packet * packet_size)),
          rows_left(first.count > 0
                        ? static_cast<int>(matrix.rows - row < Rows ? matrix.rows - row : Rows) - first_row
                        : 0) {}

    /// Whether this lane has a packet in the step.
    __device__ __forceinline__ bool has(int step) const { return step * rows_per_step < rows_left; }
    __device__ __forceinline__ int row_in_block(int step) const { return first_row + step * rows_per_step; }
    __device__ __forceinline__ PacketPosition at(int step) const {
        return {first.row + step * rows_per_step, first.column, first.count};
    }

    int packet;
    int first_row;
    PacketPosition first;
    int rows_left;
};

/// Applies an ActivationGradientEpilogue along a sweep, loading `Depth` steps ahead. The warp leaves its
/// column sums in row `partial_row` of the partial bias gradients, unless that is negative.
///
/// `products` has load(step); wait(), called before the first of those; and release(), called after the last.
template <class Access, Activation Kind, int Depth, class AnySweep, class Products>
__device__ __forceinline__ void sweep_activation_gradient(const GradientMatrices& matrices,
                                                          const AnySweep& sweep, const Products& products,
                                                          const PartialBiasGradients& partials,
                                                          std::int64_t partial_row) {
    struct Inputs {
        typename Access::Raw product, z, gate;
    };
    std::array<Inputs, Depth> ahead{};
    const auto load_saved = [&](Inputs& inputs, int step) {
        if (sweep.has(step)) {
            inputs.z = Access::load(matrices.z, sweep.at(step));
            if constexpr (is_gated(Kind)) {
                inputs.gate = Access::load(matrices.gate, sweep.at(step));
            }
        }
    };
    const auto load_product = [&](Inputs& inputs, int step) {
        if (sweep.has(step)) {
            inputs.product = products.load(step);
        }
    };
#pragma unroll
    for (int step = 0; step < Depth; ++step) {
        load_saved(ahead[step], step);
    }
    products.wait();
#pragma unroll
    for (int step = 0; step < Depth; ++step) {
        load_product(ahead[step], step);
    }

    Packet z_sums{};
    Packet gate_sums{};
#pragma unroll 1
    for (int first_step = 0; first_step < AnySweep::steps; first_step += Depth) {
        if (first_step + Depth >= AnySweep::steps) {
            products.release();
        }
#pragma unroll
        for (int slot = 0; slot < Depth; ++slot) {
            const int step = first_step + slot;
            if (sweep.has(step)) {
                Packet values = Access::widen(ahead[slot].product);
                Packet z = Access::widen(ahead[slot].z);
                Packet gate = Access::widen(ahead[slot].gate);
                load_saved(ahead[slot], step + Depth);
                load_product(ahead[slot], step + Depth);
#pragma unroll
                for (int i = 0; i < packet_size; ++i) {
                    const ActivationGradients result = activation_gradients<Kind>(values[i], z[i], gate[i]);
                    z[i] = result.z;
                    gate[i] = result.gate;
                    values[i] = result.output;
                }
                Access::store(matrices.z_gradient, sweep.at(step), z);
                add_to(z_sums, z);
                if constexpr (is_gated(Kind)) {
                    Access::store(matrices.gate_gradient, sweep.at(step), gate);
                    add_to(gate_sums, gate);
                }
                if (matrices.output) {
                    Access::store(matrices.output, sweep.at(step), values);
                }
            }
        }
    }

    const auto store_sums = [&](const MatrixRef& partial, Packet& sums) {
        if (partial && partial_row >= 0) {
            sum_across_lanes<AnySweep::lanes_per_row>(sums);
            if (threadIdx.x % warp_size < AnySweep::lanes_per_row && sweep.first.count > 0) {
                PackedAccess<float>::store(partial, {partial_row, sweep.first.column, packet_size}, sums);
            }
        }
    };
    store_sums(partials.z, z_sums);
    if constexpr (is_gated(Kind)) {
        store_sums(partials.gate, gate_sums);
    }
}

}  // namespace weft::detail

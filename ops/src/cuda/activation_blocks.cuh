#pragma once

// The activation epilogues on packets and blocks. The element-wise kernels feed them products from global
// memory, and the Hopper kernels from shared memory.

#include "cuda/elementwise.hpp"
#include "cuda/sweep.cuh"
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

/// Applies an ActivationGradientEpilogue along a sweep, loading one `Batch` of steps while it works on
/// another. The warp leaves its column sums in row `partial_row` of the partial bias gradients, unless that
/// is negative.
///
/// `products` has load(step); wait(), called before the first of those; and release(), called after the last.
template <class Access, Activation Kind, int Batch, class AnySweep, class Products>
__device__ __forceinline__ void sweep_activation_gradient(const GradientMatrices& matrices,
                                                          const AnySweep& sweep, const Products& products,
                                                          const PartialBiasGradients& partials,
                                                          std::int64_t partial_row) {
    static_assert(Batch < AnySweep::steps);
    struct Inputs {
        typename Access::Raw product, z, gate;
    };
    using Swept = SweptMatrix<Access, AnySweep>;
    const Swept saved_z(matrices.z, sweep);
    const Swept saved_gate(matrices.gate, sweep);
    const Swept z_gradient(matrices.z_gradient, sweep);
    const Swept gate_gradient(matrices.gate_gradient, sweep);
    const Swept output(matrices.output, sweep);

    std::array<Inputs, Batch> next{};
    const auto load_saved = [&](int first_step) {
#pragma unroll
        for (int slot = 0; slot < Batch; ++slot) {
            if (sweep.has(first_step + slot)) {
                next[slot].z = saved_z.load(first_step + slot);
                if constexpr (is_gated(Kind)) {
                    next[slot].gate = saved_gate.load(first_step + slot);
                }
            }
        }
    };
    const auto load_products = [&](int first_step) {
#pragma unroll
        for (int slot = 0; slot < Batch; ++slot) {
            if (sweep.has(first_step + slot)) {
                next[slot].product = products.load(first_step + slot);
            }
        }
    };
    load_saved(0);
    products.wait();
    load_products(0);

    Packet z_sums{};
    Packet gate_sums{};
#pragma unroll 1
    for (int first_step = 0; first_step < AnySweep::steps; first_step += Batch) {
        const std::array<Inputs, Batch> inputs = next;
        load_saved(first_step + Batch);
        load_products(first_step + Batch);
        if (first_step == ((AnySweep::steps - 1) / Batch - 1) * Batch) {
            products.release();
        }
#pragma unroll
        for (int slot = 0; slot < Batch; ++slot) {
            const int step = first_step + slot;
            if (sweep.has(step)) {
                Packet values = Access::widen(inputs[slot].product);
                Packet z = Access::widen(inputs[slot].z);
                Packet gate = Access::widen(inputs[slot].gate);
#pragma unroll
                for (int i = 0; i < packet_size; ++i) {
                    const ActivationGradients result = activation_gradients<Kind>(values[i], z[i], gate[i]);
                    z[i] = result.z;
                    gate[i] = result.gate;
                    values[i] = result.output;
                }
                z_gradient.store(step, z);
                add_to(z_sums, z);
                if constexpr (is_gated(Kind)) {
                    gate_gradient.store(step, gate);
                    add_to(gate_sums, gate);
                }
                if (matrices.output) {
                    output.store(step, values);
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

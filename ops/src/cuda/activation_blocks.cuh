#pragma once

// The activation epilogues on packets and blocks. The element-wise kernels feed them products from global
// memory, and the Hopper kernels from shared memory.

#include "cuda/elementwise.hpp"
#include "cuda/sweep.cuh"
#include "gemm/activation_math.hpp"
#include "gemm/epilogue_matrices.hpp"

namespace weft::detail {

template <Activation Kind, class Sigmoid = ExactSigmoid>
__device__ __forceinline__ Packet activate_packet(const Packet& z, const Packet& gate) {
    Packet output;
#pragma unroll
    for (int i = 0; i < packet_size; ++i) {
        output[i] = activation_output<Kind, Sigmoid>(z[i], gate[i]);
    }
    return output;
}

/// An ActivationGradientEpilogue along one sweep. `Rebuilds` says whether it has an activation_output.
///
/// Two batches of steps take turns: one is loaded while the other is worked on. Only loads, stores and sums
/// are guarded at the edges, so the arithmetic of a batch is free of branches and can interleave.
template <class Access, Activation Kind, class Sigmoid, bool Rebuilds, int Batch, class AnySweep>
class GradientSweep {
public:
    __device__ __forceinline__ GradientSweep(const GradientMatrices& matrices, const AnySweep& sweep)
        : sweep_(sweep),
          z_(matrices.z, sweep),
          gate_(matrices.gate, sweep),
          z_gradient_(matrices.z_gradient, sweep),
          gate_gradient_(matrices.gate_gradient, sweep),
          output_(matrices.output, sweep) {}

    /// `products` has load(step); wait(), called before the first of those; and release(), called after the
    /// last.
    template <class Products>
    __device__ __forceinline__ void run(const Products& products) {
        constexpr int last_batch = (AnySweep::steps - 1) / Batch * Batch;
        static_assert(last_batch > 0);
        std::array<Inputs, 2> batches{};
        load_saved(batches[0], 0);
        products.wait();
        load_products(batches[0], 0, products);
#pragma unroll 1
        for (int pair = 0; pair < AnySweep::steps; pair += 2 * Batch) {
#pragma unroll
            for (int turn = 0; turn < 2; ++turn) {
                const int first = pair + turn * Batch;
                load_saved(batches[1 - turn], first + Batch);
                load_products(batches[1 - turn], first + Batch, products);
                if (first + Batch == last_batch) {
                    products.release();
                }
#pragma unroll
                for (int slot = 0; slot < Batch; ++slot) {
                    // Decided at compile time for all but the slots that the last round leaves unused.
                    if (turn * Batch + slot < (AnySweep::steps - 1) % (2 * Batch) + 1 ||
                        pair + 2 * Batch < AnySweep::steps) {
                        apply(batches[turn][slot], first + slot);
                    }
                }
            }
        }
    }

    /// Leaves the warp's column sums in one row of the partial bias gradients.
    __device__ __forceinline__ void store_sums(const PartialBiasGradients& partials, std::int64_t row) {
        const auto store = [&](const MatrixRef& partial, Packet& sums) {
            if (partial) {
                sum_across_lanes<AnySweep::lanes_per_row>(sums);
                if (threadIdx.x % warp_size < AnySweep::lanes_per_row && sweep_.first.count > 0) {
                    PackedAccess<float>::store(partial, {row, sweep_.first.column, packet_size}, sums);
                }
            }
        };
        store(partials.z, z_sums_);
        if constexpr (is_gated(Kind)) {
            store(partials.gate, gate_sums_);
        }
    }

private:
    struct Input {
        typename Access::Raw product, z, gate;
    };
    using Inputs = std::array<Input, Batch>;

    __device__ __forceinline__ void load_saved(Inputs& inputs, int first) const {
#pragma unroll
        for (int slot = 0; slot < Batch; ++slot) {
            if (sweep_.has(first + slot)) {
                inputs[slot].z = z_.load(first + slot);
                if constexpr (is_gated(Kind)) {
                    inputs[slot].gate = gate_.load(first + slot);
                }
            }
        }
    }

    template <class Products>
    __device__ __forceinline__ void load_products(Inputs& inputs, int first, const Products& products) const {
#pragma unroll
        for (int slot = 0; slot < Batch; ++slot) {
            if (sweep_.has(first + slot)) {
                inputs[slot].product = products.load(first + slot);
            }
        }
    }

    __device__ __forceinline__ void apply(const Input& input, int step) {
        Packet values = Access::widen(input.product);
        Packet z = Access::widen(input.z);
        Packet gate = Access::widen(input.gate);
#pragma unroll
        for (int i = 0; i < packet_size; ++i) {
            const ActivationGradients result = activation_gradients<Kind, Sigmoid>(values[i], z[i], gate[i]);
            z[i] = result.z;
            gate[i] = result.gate;
            values[i] = result.output;
        }
        const bool inside = sweep_.has(step);
        z_gradient_.store(step, z, inside);
        if (inside) {
            add_to(z_sums_, z);
        }
        if constexpr (is_gated(Kind)) {
            gate_gradient_.store(step, gate, inside);
            if (inside) {
                add_to(gate_sums_, gate);
            }
        }
        if constexpr (Rebuilds) {
            output_.store(step, values, inside);
        }
    }

    const AnySweep& sweep_;
    SweptMatrix<Access, AnySweep> z_, gate_, z_gradient_, gate_gradient_, output_;
    Packet z_sums_{};
    Packet gate_sums_{};
};

}  // namespace weft::detail

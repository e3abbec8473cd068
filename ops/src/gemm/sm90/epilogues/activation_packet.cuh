#pragma once

#include <type_traits>

#include "kernels/activation/activation_blocks.cuh"
#include "kernels/grouped/epilogue.hpp"

namespace weft::detail::sm90 {

/// Three warps have to keep up with the tensor cores, so bf16 takes the cheaper sigmoid that is as fine as it
/// is.
template <class T>
using SigmoidFor = std::conditional_t<std::is_same_v<T, BFloat16>, FastSigmoid, ExactSigmoid>;

// An activation as epilogues take it.

template <class T, Activation Kind>
struct PlainActivation {
    static constexpr bool has_gate = is_gated(Kind);

    __device__ __forceinline__ Packet operator()(const Packet& z, const Packet& gate) const {
        return activate_packet<Kind, SigmoidFor<T>>(z, gate);
    }
    __device__ __forceinline__ ActivationGradients slopes(float z, float gate) const {
        return activation_gradients<Kind, SigmoidFor<T>>(1.0F, z, gate);
    }
};

struct ClampedActivation {
    static constexpr bool has_gate = true;

    __device__ __forceinline__ Packet operator()(const Packet& z, const Packet& gate) const {
        Packet output;
#pragma unroll
        for (int i = 0; i < packet_size; ++i) {
            output[i] = slopes(z[i], gate[i]).output;
        }
        return output;
    }
    __device__ __forceinline__ ActivationGradients slopes(float z, float gate) const {
        return activation.clamped_swiglu(z, gate);
    }

    const ExpertActivation& activation;
};

template <class T, class Visit>
__device__ __forceinline__ void visit_for_epilogue(Activation activation, const Visit& visit) {
    visit_activation(activation, [&](auto kind) { visit(PlainActivation<T, decltype(kind)::value>{}); });
}

template <class T, class Visit>
__device__ __forceinline__ void visit_for_epilogue(const ExpertActivation& activation, const Visit& visit) {
    if (activation.is_clamped) {
        visit(ClampedActivation{activation});
    } else {
        visit_for_epilogue<T>(activation.kind, visit);
    }
}

/// Where one packet of each of the ActivationMatrices goes.
struct ActivationAddresses {
    uint4* z;
    uint4* gate;
    uint4* output;
    bool streams_output = false;
};

/// Stores one packet of an ActivationEpilogue, from z and the gate after rounding. `inside` guards only the
/// stores, so that the arithmetic of several packets can interleave.
template <class T, class Activate>
__device__ __forceinline__ void store_activation(const Activate& activate, const ActivationMatrices& matrices,
                                                 ActivationAddresses to, uint4 z, uint4 gate, bool inside) {
    // The saved tensors are not read before the backward pass, so they should be the first to leave L2.
    store_if<true>(inside && matrices.z, to.z, z);
    if constexpr (Activate::has_gate) {
        store_if<true>(inside && matrices.gate, to.gate, gate);
    }
    const uint4 output = pack<T>(activate(unpack<T>(z), unpack<T>(gate)));
    store_if<false>(inside && !to.streams_output, to.output, output);
    store_if<true>(inside && to.streams_output, to.output, output);
}

}  // namespace weft::detail::sm90

#pragma once

// What becomes of the sums of a grouped product, once for the CPU and the GPU.

#include <optional>

#include <weft/grouped_gemm.hpp>

#include "kernels/activation/activation_math.hpp"
#include "kernels/grouped/operands.hpp"

namespace weft::detail {

/// An Activation, or the clamped SwiGLU.
struct ExpertActivation {
    ExpertActivation() = default;
    ExpertActivation(Activation activation, const std::optional<SwigluClamp>& swiglu_clamp)
        : kind(activation),
          is_clamped(swiglu_clamp.has_value()),
          clamp(swiglu_clamp.value_or(SwigluClamp{})) {}

    /// Calls use(i, the output at z[i] and gate[i] with its slopes) for each element.
    template <class Sigmoid = ExactSigmoid, class Use>
    WEFT_HOST_DEVICE void evaluate_piece(const Piece& z, const Piece& gate, const Use& use) const {
        if (is_clamped) {
            for (int i = 0; i < piece_size; ++i) {
                use(i, clamped_swiglu(z[i], gate[i]));
            }
            return;
        }
        visit_activation(kind, [&](auto constant) {
            for (int i = 0; i < piece_size; ++i) {
                use(i, activation_gradients<decltype(constant)::value, Sigmoid>(1.0F, z[i], gate[i]));
            }
        });
    }

    /// A NaN stays one. At the limit itself the slope is that of the inside, as in PyTorch.
    WEFT_HOST_DEVICE ActivationGradients clamped_swiglu(float z, float gate) const {
        const float limit = clamp.limit;
        const float g = gate > limit ? limit : gate;
        const float u = (z > limit ? limit : z < -limit ? -limit : z) + clamp.up_offset;
        const float s = ExactSigmoid::of(ExactSigmoid::scale * clamp.alpha * g);
        const float value = g * s;
        return {.z = z > limit || z < -limit ? 0.0F : value,
                .gate = gate > limit ? 0.0F : u * (s + clamp.alpha * (value - value * s)),
                .output = u * value};
    }

    Activation kind = Activation::swiglu;
    bool is_clamped = false;
    SwigluClamp clamp{};
};

/// The gradient of a row's weight is left in parts, one for this many columns.
constexpr int columns_per_part = 128;

/// The three epilogues of <weft/gemm.hpp>. Absent matrices are skipped.
struct GroupedEpilogue {
    enum class Kind : std::uint8_t { linear, activation, gradient };

    /// Whether the product has a second half, for the gate.
    WEFT_HOST_DEVICE bool has_gate_product() const {
        return kind == Kind::activation && is_gated(activation.kind);
    }

    /// Returns the piece's share of the gradient of its row's weight.
    WEFT_HOST_DEVICE float apply(std::int64_t group, PiecePosition at, Piece sums, Piece gate_sums) const {
        float share = 0;
        add_piece(sums, bias, at.in_row(group));
        if (kind == Kind::activation) {
            add_piece(gate_sums, gate_bias, at.in_row(group));
            activate(at, sums, gate_sums);
        } else if (kind == Kind::gradient) {
            share = differentiate(at, sums);
        } else if (accumulate) {
            add_piece(sums, d.of(group), at);
        }
        store_piece(d.of(group), at, sums);
        return share;
    }

    /// Rounds the inputs whether or not they are kept, so that inference gives the bits of training.
    WEFT_HOST_DEVICE void activate(PiecePosition at, Piece& values, Piece& gates) const {
        round_piece(values, d.first.dtype);
        round_piece(gates, d.first.dtype);
        if (z) {
            store_piece(z, at, values);
        }
        if (g) {
            store_piece(g, at, gates);
        }
        const auto keep = [&](int i, const ActivationGradients& f) { values[i] = f.output; };
#ifdef __CUDA_ARCH__
        if (is_invariant && d.first.dtype == DType::bf16) {  // As the Hopper kernels do.
            activation.evaluate_piece<FastSigmoid>(values, gates, keep);
            return;
        }
#endif
        activation.evaluate_piece(values, gates, keep);
    }

    /// Turns the gradient of the weighted output into that of z.
    WEFT_HOST_DEVICE float differentiate(PiecePosition at, Piece& values) const {
        const float weight = row_weights ? row_weights.get(at.row, 0) : 1.0F;
        Piece gate_gradients{};
        Piece outputs{};
        float share = 0;
        activation.evaluate_piece(load_piece(z, at), g ? load_piece(g, at) : Piece{},
                                  [&](int i, const ActivationGradients& f) {
                                      share += i < at.count ? values[i] * f.output : 0.0F;
                                      outputs[i] = weight * f.output;
                                      gate_gradients[i] = weight * values[i] * f.gate;
                                      values[i] = weight * values[i] * f.z;
                                  });
        if (gate_gradient) {
            store_piece(gate_gradient, at, gate_gradients);
        }
        if (weighted_output) {
            store_piece(weighted_output, at, outputs);
        }
        return share;
    }

    Kind kind = Kind::linear;
    ExpertActivation activation{};
    StackedMatrix d{};
    bool accumulate = false;
    MatrixRef bias{};       ///< [groups, n]
    MatrixRef gate_bias{};  ///< [groups, n]
    MatrixRef z{};          ///< Written by an activation, and read by its gradient.
    MatrixRef g{};

    // For a gradient.

    MatrixRef row_weights{};  ///< [m, 1]: what each row of the activation's output was multiplied by.
    MatrixRef gate_gradient{};
    MatrixRef weighted_output{};
    MatrixRef weight_gradient_parts{};  ///< Output f32 [m, n / columns_per_part, rounded up].

    /// Whether every kernel that may take a forward product must give the same bits.
    bool is_invariant = false;
};

}  // namespace weft::detail

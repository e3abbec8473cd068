#pragma once

// Residual add and RMSNorm or LayerNorm: alone, or as part of a reduction. <weft/layer.hpp> has the rules for
// all calls, and docs/norm.md a whole block.
//
//     Saved saved = mlp.forward(h, sum, stream, {.residual = residual, .norm = norm.into(normed)});
//     ...
//     norm.backward(saved.take_norm(), d_normed, d_sum, stream, {.residual_gradient = d_sum});
//     mlp.backward(std::move(saved), d_sum, dh, stream);  // d_sum is the residual's gradient too
//
// The sum is rounded to the working type, unless you give an f32 tensor for it, or for a layer's y. The
// residual may then be f32 too. The norm is then computed in fp32, and rounded once.
// Below, "own tokens" are this rank's under sequence parallelism, and all tokens without it.

#include <cstdint>
#include <optional>

#include <weft/layer.hpp>

namespace weft {

/// What a Norm is built from.
struct NormOptions {
    std::int64_t features = 0;      ///< The size of the last axis, which is normalised.
    NormKind kind = NormKind::rms;  ///< RMSNorm or LayerNorm.
    float epsilon = 1e-5F;          ///< Added to the variance, under the square root.
    DType dtype = DType::f32;       ///< The working type.
    bool bias = false;              ///< Either kind may have one.
    /// The weight starts at one and the bias at zero, unless the initializer is `none` or a custom one.
    ParameterOptions parameters{};
    bool zero_centered = false;  ///< Multiplies by 1 + weight, as Gemma does. The weight then starts at zero.
};

/// Options of one call. All ranks pass the same ones.
struct NormForwardOptions {
    /// Whether ranks hold different tokens, so that backward sums the parameters' gradients over the ranks.
    bool sequence_parallel = true;
    Overlap overlap = Overlap::automatic;  ///< Only for a reduction.
    bool inference = false;                ///< Saves nothing, and returns an empty Saved.
    TensorView residual{};                 ///< Added before the norm. Shaped like `normed`.
    /// Output, shaped like `normed`: what is normed, the new residual. May be the same view as the residual
    /// or the input. Backward reads it, so a residual or a reduction requires it except for inference.
    TensorView sum{};
    /// Set it if ranks hold different rows for another reason than sequence parallelism, such as their own
    /// heads in a norm of Q or K. Backward then sums the parameters' gradients over the ranks, whatever
    /// `sequence_parallel` is. Without it, those gradients would be wrong. Not for a reduction.
    bool sharded_rows = false;
    std::optional<Partition> token_partition{};  ///< As in ForwardOptions.
    /// Only for a reduction. With f32, `partial_sum` may be f32, and the working type is that of `normed`.
    PartialSums partial_sums = PartialSums::same;
    QuantizedInput* quantized = nullptr;  ///< Optional output: `normed` for the next layer, in FP8.
};

/// RMSNorm or LayerNorm. Its parameters, "weight" and "bias", are whole on every rank. Backward leaves all
/// ranks the same, complete gradients: do not reduce them again over this group.
class Norm : public Layer {
public:
    /// Allocates the parameters on the group's device. Communicates nothing.
    Norm(const Group& group, const NormOptions& options);

    const NormOptions& options() const { return options_; }  ///< As it was built.

    /// normed = norm(x + residual), all [own tokens, features]. Communicates nothing. `normed` may be the
    /// same view as x, for inference or if there is a sum. x may be f32 if the sum is, or if there is neither
    /// a sum nor a residual.
    Saved forward(const TensorView& x, const TensorView& normed, Stream& stream,
                  const NormForwardOptions& options = {});
    /// The same, where x is the sum of all ranks' `partial_sum`, [all tokens, features]: a reduce-scatter
    /// under sequence parallelism, else an all-reduce, whose `normed` may be the same view as `partial_sum`.
    Saved reduce_and_forward(const TensorView& partial_sum, const TensorView& normed, Stream& stream,
                             const NormForwardOptions& options = {});
    /// For ForwardOptions::norm: this norm of that layer's y, into `normed`. For inference, `normed` may be
    /// the same view as an MLP's x. Valid until this norm is bound anew or destroyed.
    FusedNorm into(const TensorView& normed);
    /// The same, and also into `quantized`, which was made for `normed`.
    FusedNorm into(const TensorView& normed, QuantizedInput& quantized);

    /// For the Saved of any of the three. d_sum = the gradient through the norm + residual_gradient, and is
    /// that of x and of the residual alike. It may be the same view as d_normed, or absent if it is not
    /// wanted. The Saved borrows the sum, or x if there is none; BackwardOptions::x replaces that. d_sum and
    /// the residual gradient have the type of what it borrows.
    void backward(Saved&& saved, const TensorView& d_normed, const TensorView& d_sum, Stream& stream,
                  const BackwardOptions& options = {});
    /// For an f32 sum: also rounds d_sum to the working type, as the dy of the layer before. d_x may be the
    /// same view as d_normed, or absent.
    void backward(Saved&& saved, const TensorView& d_normed, const TensorView& d_sum, const TensorView& d_x,
                  Stream& stream, const BackwardOptions& options = {});

private:
    NormOptions options_;
};

/// Norm::forward on parameters in your own memory. The working type is that of `normed`.
Saved norm_forward(const Group& group, const TensorView& x, const NormTensors& tensors,
                   const TensorView& normed, Stream& stream, const NormForwardOptions& options = {});
/// Norm::reduce_and_forward likewise. The working type is that of `partial_sum`, but see
/// NormForwardOptions::partial_sums.
Saved reduce_and_norm_forward(const Group& group, const TensorView& partial_sum, const NormTensors& tensors,
                              const TensorView& normed, Stream& stream,
                              const NormForwardOptions& options = {});
/// Norm::backward likewise.
void norm_backward(Saved&& saved, const NormTensors& tensors, const TensorView& d_normed,
                   const TensorView& d_sum, Stream& stream, const BackwardOptions& options = {});
void norm_backward(Saved&& saved, const NormTensors& tensors, const TensorView& d_normed,
                   const TensorView& d_sum, const TensorView& d_x, Stream& stream,
                   const BackwardOptions& options = {});

}  // namespace weft

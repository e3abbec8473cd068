#pragma once

// What the linear layers and the MLP have in common. docs/layers.md has the shapes.
//
// Forward and backward are collective, with the same options and the same gradients wanted on all ranks. They
// only queue work on their stream. The last axis of an activation holds features, and the others fold into
// rows, the tokens. Activations share one working type. Outputs overlap nothing, except where noted.
// ContextOptions::check_calls verifies that the ranks agree, at each call.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include <weft/parameter.hpp>
#include <weft/pipeline.hpp>
#include <weft/quantized_input.hpp>

namespace weft {

namespace detail {
class LayerState;
struct SavedState;
}  // namespace detail

/// RMSNorm or LayerNorm.
enum class NormKind : std::uint8_t {
    rms,    ///< normed = x / sqrt(mean(x^2) + epsilon) * weight + bias, over the last axis.
    layer,  ///< The same of x - mean(x).
};

/// A norm in the caller's own memory, whole on every rank. Each tensor is [features], in the working type or
/// f32, with any stride. All ranks leave out the same ones. Only backward uses the gradients, and it skips
/// absent ones.
struct NormTensors {
    NormKind kind = NormKind::rms;  ///< The formula.
    float epsilon = 1e-5F;          ///< Added to the mean square.
    TensorView weight{};            ///< Required.
    TensorView bias{};              ///< Optional, for either kind.
    TensorView weight_gradient{};   ///< Output.
    TensorView bias_gradient{};     ///< Output.
    bool zero_centered = false;     ///< Multiplies by 1 + weight, added in fp32, as Gemma does.
};

/// A norm of a layer's y, after the bias and the residual. See <weft/norm.hpp>.
struct FusedNorm {
    NormTensors tensors{};                ///< The norm's parameters.
    TensorView normed{};                  ///< Output, shaped like y.
    detail::LayerState* owner = nullptr;  ///< Set by Norm::into.
    QuantizedInput* quantized = nullptr;  ///< Optional output: `normed` for the next layer, in FP8.
};

/// The options of one forward. Apart from their tensors, they must be equal on all ranks.
struct ForwardOptions {
    /// The rows of all ranks together. Only an MLP or experts under sequence parallelism need it, and only
    /// when ranks hold unequal numbers of rows. Elsewhere the shapes tell it, and it is checked against them.
    std::optional<std::int64_t> total_tokens{};
    /// Whether activations whose features are not split have their first axis split instead, as by
    /// Partition::balanced or `token_partition`. Otherwise every rank holds all of them, with the same
    /// values.
    bool sequence_parallel = true;
    Overlap overlap = Overlap::automatic;  ///< How communication overlaps with the GEMMs.
    /// What an MLP keeps for backward besides x. 0: the input and the output of the activation. 1: its input.
    /// 2: nothing, so backward repeats the first GEMM. A linear layer keeps nothing else at any level.
    int recompute = 0;
    bool inference = false;  ///< Saves nothing, and returns an empty Saved.
    /// Leaves the bias of y for the caller to add. Backward still computes its gradient.
    bool skip_bias_add = false;
    /// Added to y, and shaped like it. May be the same view as y. Not for a column-parallel layer.
    TensorView residual{};
    /// Also writes the norm of y, as part of the reduction. y and the residual may then be f32, whatever the
    /// working type. Not for a column-parallel layer.
    std::optional<FusedNorm> norm{};
    GemmPolicy policy{};  ///< Reaches every GEMM. Its `invariant` holds for the whole forward.
    /// Each rank's part of the first axis under sequence parallelism, for any split. It makes `total_tokens`
    /// unnecessary.
    std::optional<Partition> token_partition{};
    /// For the reduction of y, and that of dx in backward. An embedding's sum is exact either way.
    PartialSums partial_sums = PartialSums::same;
    /// Leaves the inputs of FP8 weights in the working type, whatever their format says.
    bool weight_only = false;
    /// x in FP8, as a norm has written it. An MLP or a column-parallel layer then does not quantise x again.
    const QuantizedInput* quantized_x = nullptr;
};

/// Backward splits the tokens as its forward did.
struct BackwardOptions {
    bool accumulate = false;  ///< Adds to the parameters' gradients instead of overwriting them. Not to dx.
    /// Added to dx, and shaped like it. May be the same view as dx.
    TensorView residual_gradient{};
    TensorView x{};                    ///< A recomputed x, to use in place of the one that forward borrowed.
    std::optional<Overlap> overlap{};  ///< By default forward's.
    std::optional<GemmPolicy> policy{};         ///< By default forward's. Backward ignores `invariant`.
    std::optional<PartialSums> partial_sums{};  ///< By default forward's.
};

/// What one forward leaves for its backward, which consumes it. Any number may exist at once.
///
/// It borrows x, which must keep its values until backward has run, unless backward is given another. Its own
/// memory is freed in the order of forward's stream, or of backward's. That may be another stream, if the
/// caller has made it wait for forward. A backward that refuses its arguments leaves the Saved as it was.
class Saved {
public:
    /// Empty.
    Saved();
    explicit Saved(std::unique_ptr<detail::SavedState> state);
    Saved(Saved&& other) noexcept;
    Saved& operator=(Saved&& other) noexcept;
    ~Saved();

    /// Whether it is not empty.
    explicit operator bool() const { return state_ != nullptr; }

    /// Moves out what a forward with a `norm` has left for that norm's backward, which borrows y. Empty if
    /// there is nothing.
    Saved take_norm();

    detail::SavedState* state() const { return state_.get(); }

private:
    std::unique_ptr<detail::SavedState> state_;
};

/// The parameters of a layer. Move-only; use it from one thread at a time.
///
/// Construction communicates nothing, and waits on the host until the parameters are ready for any stream.
/// Before it frees them, destruction waits on the host for the streams that forward and backward were given.
class Layer {
public:
    /// The ranks that it is split over.
    const Group& group() const;
    /// Each weight, followed by its bias, scales and adapter if it has any. They live as long as the layer,
    /// and follow bind().
    std::span<const Parameter> parameters() const;
    /// Throws InvalidArgument, listing the names, if there is none of this one.
    const Parameter& parameter(std::string_view name) const;
    /// Null if there is none of this name.
    const Parameter* find_parameter(std::string_view name) const;

    /// Makes later calls use the caller's memory for a parameter, as it is. Both views have the shard's local
    /// shape, any strides, and the working type or f32. Without a gradient, the parameter is frozen.
    /// The tensors of a quantised weight have the types that its format gives, and take no gradient.
    void bind(std::string_view name, const TensorView& value, const TensorView& gradient = {});

    detail::LayerState& state() const;

protected:
    explicit Layer(std::unique_ptr<detail::LayerState> state);
    Layer(Layer&& other) noexcept;
    Layer& operator=(Layer&& other) noexcept;
    ~Layer();

private:
    std::unique_ptr<detail::LayerState> state_;
};

}  // namespace weft

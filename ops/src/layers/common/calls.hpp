#pragma once

// What the forward and backward calls of all layers share: their saved state and their validation.

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <weft/layer.hpp>

#include "pipeline/matmul.hpp"
#include "pipeline/operands.hpp"
#include "pipeline/tokens.hpp"

namespace weft::detail {

/// One kind of layer, by the names of its calls.
struct LayerKind {
    std::string_view forward;
    std::string_view backward;
    bool takes_adapters = false;
};

/// What every forward leaves for its backward. An operator that keeps more passes it to save().
struct SavedState {
    SavedState(const LayerKind& kind, Tokens call_tokens, const TensorView& input,
               const ForwardOptions& options);
    SavedState(const SavedState&) = delete;
    SavedState& operator=(const SavedState&) = delete;
    virtual ~SavedState() = default;

    /// Has its memory freed in the order of `stream`.
    virtual void set_stream(Stream& /*stream*/) {}

    std::string_view forward;  ///< The call that made it.
    Tokens tokens;
    TensorView x;
    Overlap overlap;
    GemmPolicy policy;
    PartialSums partial_sums;
    Saved norm;               ///< For a fused norm.
    std::uint64_t layer = 0;  ///< The identity of the layer that made it; 0 for a free function.
};

/// The same with an operator's own type, which has a set_stream() for its tensors.
template <class Kept>
struct SavedWith final : SavedState {
    SavedWith(const LayerKind& kind, const Tokens& call_tokens, const TensorView& input,
              const ForwardOptions& options, Kept own)
        : SavedState(kind, call_tokens, input, options), kept(std::move(own)) {}

    void set_stream(Stream& stream) override { kept.set_stream(stream); }

    Kept kept;
};

constexpr Spread spread_of(const ForwardOptions& options) {
    return options.sequence_parallel ? Spread::scattered : Spread::replicated;
}

inline TokenSplit split_of(const ForwardOptions& options) {
    return {spread_of(options), options.total_tokens, options.token_partition};
}

/// The Check of a forward call, which has validated the stream and the options that are not tensors.
Check check_forward(const LayerKind& kind, const Group& group, const Stream& stream,
                    const ForwardOptions& options);

/// What a forward call returns.
Saved save(const LayerKind& kind, const Tokens& tokens, const TensorView& x, const ForwardOptions& options);

/// The same for an operator that keeps something of its own. One kind always keeps one type.
template <class Kept>
Saved save(const LayerKind& kind, const Tokens& tokens, const TensorView& x, const ForwardOptions& options,
           Kept kept) {
    if (options.inference) {
        return {};
    }
    return Saved(std::make_unique<SavedWith<Kept>>(kind, tokens, x, options, std::move(kept)));
}

/// What that save() was given, in a state whose kind state_of() has checked.
template <class Kept>
const Kept& kept_in(const SavedState& state) {
    return static_cast<const SavedWith<Kept>&>(state).kept;
}

/// The Saved's state, which must come from this kind of layer.
SavedState& state_of(const Saved& saved, const LayerKind& kind, const Stream& stream);

/// A backward call, with its options resolved against those of its forward.
struct BackwardCall {
    /// Validates the Saved, the stream and x. Borrows the first until consume().
    BackwardCall(const LayerKind& kind, const Saved& saved, const Stream& stream,
                 const BackwardOptions& options);

    /// Validates dx, which may be absent, and the residual gradient.
    void check_input_gradient(const TensorView& dx, const BackwardOptions& options,
                              std::string_view name = "dx");

    SavedState& state;
    const Tokens& tokens;
    const TensorView& x;
    Check check;
    Operands operands;
    Overlap overlap;
    GemmPolicy policy;
    PartialSums partial_sums;
};

/// Empties `saved`, once nothing can refuse the call. The result frees its memory in `stream`'s order.
[[nodiscard]] Saved consume(Saved& saved, Stream& stream);

/// How messages name the tensors of one linear map.
struct LinearNames {
    std::string_view weight = "weight";
    std::string_view bias = "bias";
    std::string_view weight_gradient = "weight_gradient";
    std::string_view bias_gradient = "bias_gradient";
    std::string_view weight_scale = "weight_scale";
    std::string_view weight_zero_point = "weight_zero_point";
    std::string_view input_scale = "input_scale";
    std::string_view lora_a = "lora_a";
    std::string_view lora_b = "lora_b";
};

enum class Pass : std::uint8_t { forward, backward };

/// Checks that the weight is a matrix, and returns [out, in] in elements.
Shape checked_shape(const Operands& operands, const LinearTensors& linear, const LinearNames& names = {});

/// Validates the tensors that the pass uses, for a weight of this shape: [out, in], or a stack of those.
/// Refuses an adapter.
void check_linear(Operands& operands, Pass pass, const LinearTensors& linear, const Shape& shape,
                  const LinearNames& names = {});

/// The same for a call that takes adapters.
void check_adapted_linear(Operands& operands, Pass pass, const LinearTensors& linear, const Shape& shape,
                          const LinearNames& names = {});

/// Refuses replicas, which only a column-parallel layer has.
void check_unreplicated(const Check& check, const LinearTensors& linear, const LinearNames& names = {});

/// Validates the x of a layer that reads all of it before it writes. For inference, x may therefore be y or
/// the fused norm's output.
void check_replaceable_input(Operands& operands, const TensorView& x, const Shape& shape, const TensorView& y,
                             const ForwardOptions& options);

/// Validates y, and the residual if there is one.
void check_output(Operands& operands, const TensorView& y, const Shape& shape, const ForwardOptions& options);

/// The bias that forward adds to y.
inline TensorView output_bias(const TensorView& bias, const ForwardOptions& options) {
    return options.skip_bias_add ? TensorView() : bias;
}

RowNorm row_norm(const NormTensors& tensors, const TensorView& normed, QuantizedInput* quantized = nullptr);
/// The norm among a layer's options, or none.
RowNorm fused_norm(const ForwardOptions& options);

/// The last product of a row-parallel layer or an MLP, for the matrix x and an [out, in] weight.
ReducedProduct output_product(const Operand& x, const Operand& weight, const TensorView& bias,
                              const TensorView& y, const ForwardOptions& options);

}  // namespace weft::detail

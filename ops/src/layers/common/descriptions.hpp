#pragma once

// What the layers' calls give the checking mode to compare.

#include <string_view>

#include "layers/common/calls.hpp"
#include "pipeline/comparison.hpp"

namespace weft::detail {

/// A forward's options, with its fused norm.
void describe_forward(Comparison& comparison, const ForwardOptions& options);
/// A backward's options, and whether it wants dx. A norm's takes this alone, as its ranks' rows may differ.
void describe_backward(Comparison& comparison, const BackwardCall& call, const BackwardOptions& options,
                       std::string_view name, const TensorView& dx);

/// The same, with the tokens of its forward.
void describe_layer_backward(Comparison& comparison, const BackwardCall& call, const BackwardOptions& options,
                             const TensorView& dx);

/// A forward's x that has all features, and this rank's own tokens.
void describe_input(Comparison& comparison, const TensorView& x, const ForwardOptions& options);
/// An optional input with all features. Without sequence parallelism, all ranks hold the same.
void describe_tokens(Comparison& comparison, std::string_view name, const TensorView& view, Spread spread);

/// Which features of a linear map the ranks split.
enum class Parallel : std::uint8_t { column, row };

/// `prefix` starts the names of the tensors.
void describe_linear(Comparison& comparison, Pass pass, Parallel parallel, std::string_view prefix,
                     const LinearTensors& linear);
void describe_norm(Comparison& comparison, Pass pass, const NormTensors& tensors);
void describe_norm_kind(Comparison& comparison, NormKind kind, float epsilon, bool zero_centered);

}  // namespace weft::detail

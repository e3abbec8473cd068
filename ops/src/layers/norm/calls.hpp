#pragma once

// What a norm's own calls share with the layers that it is fused into.

#include <string_view>
#include <utility>

#include <weft/norm.hpp>

#include "kernels/norm/normed_sum.hpp"
#include "layers/common/calls.hpp"

namespace weft::detail {

constexpr LayerKind norm_kind{"norm forward", "norm backward"};

/// What a norm keeps for its backward, besides the sum.
struct SavedNorm {
    void set_stream(Stream& /*stream*/) {}

    DType dtype = DType::f32;  ///< The working type. The sum may be f32 instead.
    /// Whether the same rows on all ranks would be a mistake, which forward could not look for.
    bool expects_distinct_rows = false;
};

void check_epsilon(const Check& check, float epsilon);
/// Validates what both passes use.
void check_weight(Operands& operands, const NormTensors& tensors, std::int64_t features);

/// The tensor that gives a call its working type, and its name.
using WorkingTensor = std::pair<const TensorView&, std::string_view>;

/// For a norm by itself: x, unless that is f32.
WorkingTensor working_input(const TensorView& x, const TensorView& normed);
/// For a reduction.
WorkingTensor working_tensor(const TensorView& partial_sum, const TensorView& normed,
                             const NormForwardOptions& options);
/// For a layer that has no input in that type: y, unless that is f32 and has a norm.
WorkingTensor working_output(const TensorView& y, const ForwardOptions& options);

/// Validates the norm among a layer's options, if there is one, for this y.
void check_fused_norm(Operands& operands, const Group& group, const TensorView& y,
                      const ForwardOptions& options, Stream& stream);

/// Adds to what a layer has saved, if anything, what the backward of that norm needs.
Saved with_fused_norm(Saved saved, const TensorView& y, const ForwardOptions& options);

}  // namespace weft::detail

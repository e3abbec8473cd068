#pragma once

// The block scales of FP8 tokens and weights, as cuBLASLt takes them.

#include <optional>
#include <span>
#include <vector>

#include "gemm/blas_call.hpp"

namespace weft::detail {

/// The mode in which this GPU and this cuBLASLt multiply the tokens with each of the weights, if there is
/// one.
std::optional<ScaleMode> scale_mode_for(const Operand& tokens, std::span<const Operand> weights,
                                        const Device& device);

/// A call's rows must be a multiple of this.
constexpr std::int64_t row_unit(ScaleMode mode) {
    return mode == ScaleMode::blocks ? 4 : 1;
}

/// Copies in f32, which the constructor queues.
class LtScales {
public:
    LtScales(ScaleMode mode, const Operand& tokens, std::span<const Operand> weights, Stream& stream);

    const TensorView& of_tokens() const { return copies_.front(); }
    const TensorView& of_weight(std::size_t index) const { return copies_[index + 1]; }

private:
    std::vector<Tensor> copies_;
};

}  // namespace weft::detail

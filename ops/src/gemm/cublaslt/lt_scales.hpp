#pragma once

// The block scales of FP8 tokens and weights, as cuBLASLt takes them.

#include <optional>
#include <span>
#include <vector>

#include "gemm/blas_call.hpp"

namespace weft::detail {

/// The side of a block in ScaleMode::blocks.
constexpr std::int64_t scaled_block = 128;

/// The mode in which this GPU and this cuBLASLt multiply the tokens with each of the weights, if there is
/// one.
std::optional<ScaleMode> scale_mode_for(const Operand& tokens, std::span<const Operand> weights,
                                        const Device& device);

/// A call's rows must be a multiple of this.
constexpr std::int64_t row_unit(ScaleMode mode) {
    return mode == ScaleMode::blocks ? 4 : 1;
}

/// Whether a weight of `n` outputs ends on a whole block of the mode.
constexpr bool ends_on_block(ScaleMode mode, std::int64_t n) {
    return mode == ScaleMode::vectors || (mode == ScaleMode::blocks && n % scaled_block == 0);
}

/// Copies in f32, which the constructor queues. They lie one after another, so those of a weight also serve
/// for it and the next as one, if it ends on a whole block.
class LtScales {
public:
    LtScales(ScaleMode mode, const Operand& tokens, std::span<const Operand> weights, Stream& stream);

    const TensorView& of_tokens() const { return copies_.front(); }
    const TensorView& of_weight(std::size_t index) const { return copies_[index + 1]; }

private:
    Tensor memory_;
    std::vector<TensorView> copies_;
};

}  // namespace weft::detail

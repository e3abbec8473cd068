#pragma once

#include <optional>
#include <span>

#include <weft/parameter.hpp>

#include "gemm/problem.hpp"
#include "kernels/quantize/input_rows.hpp"

namespace weft::detail {

/// The input of some weights as their GEMM takes it: itself, or e4m3 with scales if all of them ask for that
/// and none has an adapter.
///
/// A quantised token is one row of bytes, its elements and then its scales, so one gather moves both.
class WorkingInput {
public:
    /// No input.
    WorkingInput() = default;
    /// Only allocates, and loads the kernel. x is a matrix.
    WorkingInput(const TensorView& x, std::span<const LinearTensors> linears, bool weight_only,
                 Stream& stream);

    /// This rank's tokens, as they travel.
    const TensorView& rows() const { return packed_ ? packed_ : x_; }
    /// The operand that rows of that form stand for, from any ranks.
    Operand operand(const TensorView& rows) const;

    /// Queues the quantisation, if there is one. It comes before any use of rows().
    void quantize(Stream& stream) const;
    /// For the GEMM that writes x to do that instead. There is one weight.
    std::optional<QuantizedOutput> as_output() const;

private:
    TensorView x_;
    Tensor packed_;
    InputQuantization job_;
    TensorView fixed_scale_;  // The first weight's.
};

}  // namespace weft::detail

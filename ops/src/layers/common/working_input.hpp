#pragma once

#include <optional>
#include <span>

#include <weft/layer.hpp>

#include "check.hpp"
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
    /// The same, or else it borrows the options' quantized_x, which has passed check_quantized_x().
    static WorkingInput of_call(const TensorView& x, std::span<const LinearTensors> linears,
                                const ForwardOptions& options, Stream& stream);
    static void check_quantized_x(const Check& check, const TensorView& x,
                                  std::span<const LinearTensors> linears, const ForwardOptions& options);
    /// Checks that `input`, which the call names `name`, was made for x.
    static const WorkingInput& checked(const Check& check, std::string_view name, const QuantizedInput& input,
                                       std::string_view x_name, const TensorView& x);

    /// This rank's tokens, as they travel.
    const TensorView& rows() const { return packed_ ? packed_ : x_; }
    /// The operand that rows of that form stand for, from any ranks.
    Operand operand(const TensorView& rows) const;

    // Three ways to quantise, one of which comes before any use of rows(). Each gives nothing to do if the
    // input stays as it is.

    /// Queues a kernel of its own, unless the rows are borrowed.
    void quantize(Stream& stream) const;
    /// For the GEMM that makes x. There is one weight.
    std::optional<QuantizedOutput> as_output() const;
    /// For the norm that makes x, which must then run the job.
    const InputQuantization* leave_to_norm();

private:
    TensorView x_;
    Tensor memory_;
    TensorView packed_;  // That memory, or a QuantizedInput's.
    InputQuantization job_;
    TensorView fixed_scale_;  // The first weight's.
    bool has_norm_ = false;
};

}  // namespace weft::detail

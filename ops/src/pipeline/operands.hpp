#pragma once

#include <string_view>
#include <vector>

#include <weft/group.hpp>

#include "checked_views.hpp"
#include "pipeline/small_vector.hpp"
#include "pipeline/tokens.hpp"

namespace weft::detail {

/// The Check of a collective call, which has made sure that the stream is on the group's device.
Check check_call(std::string_view operation, const Group& group, const Stream& stream);

/// Validates the tensors of one call in turn: each by itself, and that no output overlaps another.
/// The names and the views must outlive it.
class Operands {
public:
    /// `working` gives the call's working type. `tokens` explain a wrong number of rows, and must outlive it.
    Operands(const Check& check, std::string_view name, const TensorView& working,
             const Tokens* tokens = nullptr);

    const Check& check() const { return check_; }
    /// For the tensors that follow.
    void set_working_type(DType dtype) { dtype_ = dtype; }

    // Activations: required, in the working type, and with leading axes that fold into rows.

    /// `may_be` is an output that this input may be the same view as.
    void input(std::string_view name, const TensorView& view, const Shape& shape,
               const TensorView& may_be = {});
    void output(std::string_view name, const TensorView& view, const Shape& shape);

    /// As input() and output(), for a norm's sum or what is added to it.
    void summand(std::string_view name, const TensorView& view, const Shape& shape, bool may_be_f32,
                 const TensorView& may_be = {});
    void sum(std::string_view name, const TensorView& view, const Shape& shape, bool may_be_f32);

    /// As input() or output(), for a rank's partial sum in f32.
    void f32_partial_sum(std::string_view name, const TensorView& view, const Shape& shape, bool written);

    /// An input of a product, which may instead be FP8 and have a scale.
    void factor(std::string_view name, const TensorView& view, const Shape& shape,
                std::string_view scale_name, const TensorView& scale);

    // Parameters and their gradients: optional, and in the working type or f32.

    void parameter(std::string_view name, const TensorView& view, const Shape& shape);
    void gradient(std::string_view name, const TensorView& view, const Shape& shape);

    /// A required input of exactly this type, such as a quantised weight or its scales.
    void stored(std::string_view name, const TensorView& view, const Shape& shape, DType dtype);

    /// An optional input or output whose type the caller checks. Its leading axes fold into rows.
    void of_any_type(std::string_view name, const TensorView& view, const Shape& shape, bool written);

    /// Checks that a weight is a matrix, and returns its shape.
    const Shape& weight_shape(std::string_view name, const TensorView& weight) const;

private:
    void check_activation(std::string_view name, const TensorView& view, const Shape& shape,
                          bool may_be_f32) const;
    void check_shape(std::string_view name, const TensorView& view, const Shape& shape) const;
    void check_rows(std::string_view name, const TensorView& view) const;
    void check_parameter(std::string_view name, const TensorView& view, const Shape& shape) const;
    void add(const CheckedView& view) { add_apart(check_, views_, view); }

    Check check_;
    DType dtype_;
    const Tokens* tokens_;
    SmallVector<CheckedView, 20> views_;
};

/// Refuses ids that are neither i32 nor i64. An absent view passes.
void check_id_type(const Check& check, std::string_view name, const TensorView& ids);

/// Each as a matrix.
std::vector<TensorView> as_matrices(const std::vector<TensorView>& views);

}  // namespace weft::detail

#include "pipeline/operands.hpp"

#include "gemm/validate.hpp"
#include "group_state.hpp"

namespace weft::detail {

Check check_call(std::string_view operation, const Group& group, const Stream& stream) {
    const Check check(operation, group.device());
    const Location location = stream.device().location();
    check.that(location == group.device().location(), "the stream is on {}, but the group is on {}", location,
               group.device().location());
    group.state().check_usable(check, stream);
    return check;
}

Operands::Operands(const Check& check, std::string_view name, const TensorView& working, const Tokens* tokens)
    : check_(check), dtype_(working.dtype()), tokens_(tokens) {
    check_.input(name, working);
    check_.compute_type(name, working);
}

void Operands::input(std::string_view name, const TensorView& view, const Shape& shape,
                     const TensorView& may_be) {
    summand(name, view, shape, /*may_be_f32=*/false, may_be);
}

void Operands::output(std::string_view name, const TensorView& view, const Shape& shape) {
    sum(name, view, shape, /*may_be_f32=*/false);
}

void Operands::summand(std::string_view name, const TensorView& view, const Shape& shape, bool may_be_f32,
                       const TensorView& may_be) {
    check_.input(name, view);
    check_activation(name, view, shape, may_be_f32);
    if (!same_view(view, may_be)) {
        add({name, &view, false});
    }
}

void Operands::sum(std::string_view name, const TensorView& view, const Shape& shape, bool may_be_f32) {
    check_.output(name, view);
    check_activation(name, view, shape, may_be_f32);
    add({name, &view, true});
}

void Operands::f32_partial_sum(std::string_view name, const TensorView& view, const Shape& shape,
                               bool written) {
    written ? check_.output(name, view) : check_.input(name, view);
    check_shape(name, view, shape);
    check_.that(view.dtype() == DType::f32, "{} is {}, but partial_sums is f32", name, view);
    check_rows(name, view);
    add({name, &view, written});
}

void Operands::factor(std::string_view name, const TensorView& view, const Shape& shape,
                      std::string_view scale_name, const TensorView& scale) {
    validate_scale(check_, scale_name, scale, view);
    if (!scale) {
        input(name, view, shape);
        return;
    }
    check_.input(name, view);
    check_shape(name, view, shape);
    check_rows(name, view);
    add({name, &view, false});
    add({scale_name, &scale, false});
}

void Operands::parameter(std::string_view name, const TensorView& view, const Shape& shape) {
    if (view) {
        check_.input(name, view);
        check_parameter(name, view, shape);
        add({name, &view, false});
    }
}

void Operands::gradient(std::string_view name, const TensorView& view, const Shape& shape) {
    if (view) {
        check_.output(name, view);
        check_parameter(name, view, shape);
        add({name, &view, true});
    }
}

void Operands::stored(std::string_view name, const TensorView& view, const Shape& shape, DType dtype) {
    check_.input(name, view);
    check_.dtype(name, view, dtype);
    check_.shape(name, view, shape);
    add({name, &view, false});
}

void Operands::of_any_type(std::string_view name, const TensorView& view, const Shape& shape, bool written) {
    if (view) {
        written ? check_.output(name, view) : check_.input(name, view);
        check_.shape(name, view, shape);
        if (view.axes() > 2) {
            check_rows(name, view);
        }
        add({name, &view, written});
    }
}

const Shape& Operands::weight_shape(std::string_view name, const TensorView& weight) const {
    check_.input(name, weight);
    check_.that(weight.axes() == 2, "{} is {}, but must be a matrix", name, weight);
    return weight.shape();
}

void Operands::check_activation(std::string_view name, const TensorView& view, const Shape& shape,
                                bool may_be_f32) const {
    check_shape(name, view, shape);
    if (!may_be_f32 || view.dtype() != DType::f32) {
        check_.dtype(name, view, dtype_);
    }
    check_rows(name, view);
}

void Operands::check_shape(std::string_view name, const TensorView& view, const Shape& shape) const {
    if (tokens_ != nullptr && view.axes() == shape.axes() && view.size(0) != shape[0] &&
        tokens_->group().size() > 1) {
        check_.fail("{} has shape {}, but must be {}: {}", name, view.shape(), shape,
                    tokens_->explain_split());
    }
    check_.shape(name, view, shape);
}

void Operands::check_rows(std::string_view name, const TensorView& view) const {
    if (view.axes() == 2) {
        return;
    }
    try {
        static_cast<void>(view.as_matrix());
    } catch (const InvalidArgument&) {
        check_.fail("{} is {} with strides {}, so its leading axes do not fold into rows", name, view,
                    view.strides());
    }
}

void Operands::check_parameter(std::string_view name, const TensorView& view, const Shape& shape) const {
    check_.shape(name, view, shape);
    check_.that(view.dtype() == dtype_ || view.dtype() == DType::f32,
                "{} is {}, but must be f32 or in the working type, {}", name, view, dtype_);
}

void check_id_type(const Check& check, std::string_view name, const TensorView& ids) {
    check.that(!ids || ids.dtype() == DType::i32 || ids.dtype() == DType::i64,
               "{} has type {}, but must be i32 or i64", name, ids.dtype());
}

std::vector<TensorView> as_matrices(const std::vector<TensorView>& views) {
    std::vector<TensorView> matrices;
    matrices.reserve(views.size());
    for (const TensorView& view : views) {
        matrices.push_back(view.as_matrix());
    }
    return matrices;
}

}  // namespace weft::detail

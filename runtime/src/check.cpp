#include "check.hpp"

#include "backend.hpp"

namespace weft::detail {

Check::Check(std::string_view operation, const Device& device)
    : operation_(operation), location_(device.location()), rank_(device.backend().rank()) {}

std::string Check::message(std::string_view cause) const {
    return rank_ < 0 ? fmt::format("{}: {}", operation_, cause)
                     : fmt::format("{} (rank {}): {}", operation_, rank_, cause);
}

void Check::input(std::string_view name, const TensorView& view) const {
    that(static_cast<bool>(view), "{} is missing", name);
    that(view.location() == location_, "{} is on {}, but the stream is on {}", name, view.location(),
         location_);
}

void Check::output(std::string_view name, const TensorView& view) const {
    input(name, view);
    that(elements_are_distinct(view), "{} is an output, but its strides {} make elements of {} overlap", name,
         view.strides(), view.shape());
}

void Check::shape(std::string_view name, const TensorView& view, const Shape& expected) const {
    that(view.shape() == expected, "{} has shape {}, but must be {}", name, view.shape(), expected);
}

void Check::dtype(std::string_view name, const TensorView& view, DType expected) const {
    that(view.dtype() == expected, "{} has type {}, but must be {}", name, view.dtype(), expected);
}

void Check::compute_type(std::string_view name, const TensorView& view) const {
    that(is_compute_type(view.dtype()), "{} has type {}, but must be f32, f16 or bf16", name, view.dtype());
}

void Check::scalar(std::string_view name, const TensorView& view) const {
    input(name, view);
    that(view.dtype() == DType::f32 && view.element_count() == 1, "{} is {}, but must be one f32", name,
         view);
}

void Check::apart(std::string_view first_name, const TensorView& first, std::string_view second_name,
                  const TensorView& second) const {
    that(!overlap(first, second), "{} and {} overlap in memory", first_name, second_name);
}

}  // namespace weft::detail

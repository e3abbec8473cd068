#include "layers/common/working_input.hpp"

#include <algorithm>

#include "aliasing.hpp"
#include "kernels/quantize/block_scale_kernels.hpp"

namespace weft::detail {
namespace {

/// Rows and their scales start where vector loads and the TMA can take them.
std::int64_t padded_bytes(std::int64_t bytes) {
    return ceil_div<std::int64_t>(bytes, 16) * 16;
}

/// Long rows start on cache lines, which the TMA reads faster.
std::int64_t row_bytes(const InputQuantization& job) {
    constexpr std::int64_t line = 128;
    const std::int64_t bytes = padded_bytes(job.features) + padded_bytes(job.blocks * size_of(DType::f32));
    return bytes < 8 * line ? bytes : ceil_div(bytes, line) * line;
}

InputScaling shared_scaling(std::span<const LinearTensors> linears) {
    const InputScaling scaling = linears.front().format.input;
    const bool all_ask = std::ranges::all_of(linears, [&](const LinearTensors& linear) {
        return linear.format.type == WeightType::fp8 && linear.format.input == scaling && !linear.lora_a;
    });
    const bool fits =
        scaling != InputScaling::fixed || std::ssize(linears) <= InputQuantization::most_fixed_scales;
    return all_ask && fits ? scaling : InputScaling::none;
}

using FixedScales = decltype(InputQuantization::fixed_scales);

FixedScales fixed_scales_of(std::span<const LinearTensors> linears, InputScaling scaling) {
    FixedScales scales{};
    if (scaling == InputScaling::fixed) {
        std::ranges::transform(linears, scales.begin(), [](const LinearTensors& linear) {
            return static_cast<const float*>(linear.input_scale.data());
        });
    }
    return scales;
}

}  // namespace

WorkingInput::WorkingInput(const TensorView& x, std::span<const LinearTensors> linears, bool weight_only,
                           Stream& stream)
    : x_(x) {
    const InputScaling scaling = weight_only ? InputScaling::none : shared_scaling(linears);
    job_.scaling = scaling;
    if (scaling == InputScaling::none || x.size(1) == 0) {
        return;
    }
    BlockScaleKernels::of(stream.device());
    job_ = {.scaling = scaling,
            .tokens = x.size(0),
            .features = x.size(1),
            .blocks = input_block(scaling) == 0 ? 1 : ceil_div(x.size(1), input_block(scaling)),
            .x = MatrixRef(x),
            .fixed_scales = fixed_scales_of(linears, scaling)};
    packed_ = memory_ = Tensor({job_.tokens, row_bytes(job_)}, DType::u8, stream);
    const Operand own = operand(packed_);
    job_.values = MatrixRef(own.values);
    job_.scales = MatrixRef(own.scale);
    fixed_scale_ = scaling == InputScaling::fixed ? linears.front().input_scale : TensorView();
}

WorkingInput WorkingInput::of_call(const TensorView& x, std::span<const LinearTensors> linears,
                                   const ForwardOptions& options, Stream& stream) {
    if (options.quantized_x == nullptr || options.weight_only) {
        return {x, linears, options.weight_only, stream};
    }
    WorkingInput borrower;
    borrower.x_ = x;
    borrower.packed_ = options.quantized_x->state()->packed_;
    borrower.job_ = options.quantized_x->state()->job_;
    return borrower;
}

const WorkingInput& WorkingInput::checked(const Check& check, std::string_view name,
                                          const QuantizedInput& input, std::string_view x_name,
                                          const TensorView& x) {
    check.that(input.state() != nullptr, "{} has been moved from", name);
    const TensorView& made_for = input.state()->x_;
    check.that(x.element_count() == 0 ? x.shape() == made_for.shape() : same_view(x, made_for),
               "{} was made for another tensor than {}", name, x_name);
    return *input.state();
}

void WorkingInput::check_quantized_x(const Check& check, const TensorView& x,
                                     std::span<const LinearTensors> linears, const ForwardOptions& options) {
    if (options.quantized_x == nullptr) {
        return;
    }
    const WorkingInput& given = checked(check, "quantized_x", *options.quantized_x, "x", x.as_matrix());
    const InputScaling scaling = shared_scaling(linears);
    check.that(given.job_.scaling == scaling &&
                   (!given.packed_ || given.job_.fixed_scales == fixed_scales_of(linears, scaling)),
               "quantized_x was made for weights that scale their input in another way");
    check.that(given.has_norm_, "no norm has written quantized_x: pass it to the norm that makes x");
}

Operand WorkingInput::operand(const TensorView& rows) const {
    if (!packed_) {
        return rows;
    }
    const auto part = [&](std::int64_t first_byte, DType dtype, std::int64_t columns) {
        return TensorView(rows.columns({first_byte, rows.size(1)}).data(), dtype, {rows.size(0), columns},
                          {rows.size(1) / size_of(dtype), 1}, rows.location());
    };
    const WeightFormat format{.type = WeightType::fp8,
                              .block_out = 1,
                              .block_in = input_block(job_.scaling),
                              .input = job_.scaling};
    return {part(0, DType::e4m3, job_.features),
            part(padded_bytes(job_.features), DType::f32, job_.blocks),
            {.format = format, .working_type = x_.dtype()}};
}

std::optional<QuantizedOutput> WorkingInput::as_output() const {
    if (!packed_) {
        return std::nullopt;
    }
    const Operand own = operand(packed_);
    return QuantizedOutput{job_.scaling, own.values, own.scale, fixed_scale_};
}

const InputQuantization* WorkingInput::leave_to_norm() {
    has_norm_ = true;
    return job_.items() > 0 ? &job_ : nullptr;
}

void WorkingInput::quantize(Stream& stream) const {
    if (memory_ && job_.items() > 0) {
        BlockScaleKernels::of(stream.device()).quantize_input(job_, stream);
    }
}

}  // namespace weft::detail

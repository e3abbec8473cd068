#include "gemm/sm90/scaled/operands.hpp"

#include <algorithm>
#include <bit>

#include "aliasing.hpp"

namespace weft::detail::sm90 {
namespace {

bool is_fp8_in_rows(const Operand& operand, bool is_weight) {
    return operand.blocks && operand.blocks->format.type == WeightType::fp8 &&
           operand.blocks->is_transposed == is_weight && operand.values.stride(1) == 1 &&
           has_aligned_rows(operand.values) && operand.values.size(1) % 2 == 0;
}

bool spans_k(const Operand& operand) {
    return scaled_run(operand.blocks->format, operand.values.size(1)) == 0;
}

/// Whether a step has one scale along k, and the kernel can reach them with 32-bit offsets.
bool has_step_scales(const Operand& operand) {
    return (spans_k(operand) || operand.blocks->format.block_in == quantized_step) &&
           extent_in_bytes(operand.scale) <= INT32_MAX;
}

/// Whether the columns of a box share their scales, and a shift finds those.
bool has_box_scales(const Operand& weight) {
    const auto block = static_cast<std::uint64_t>(weight.blocks->format.block_out);
    return block % box_size == 0 && std::popcount(block) <= 1;
}

/// Whether each token has one scale, and each output has one or all share one. Their loop takes two steps or
/// more.
bool has_outer_scales(const GemmProblem& problem) {
    const Operand& weight = problem.b.front();
    return problem.k() > quantized_step && spans_k(problem.a.front()) && spans_k(weight) &&
           weight.blocks->format.block_out <= 1;
}

TensorView as_pairs(const Operand& operand, DType dtype) {
    const TensorView& bytes = operand.values;
    return {
        bytes.data(), dtype, {bytes.size(0), bytes.size(1) / 2}, {bytes.stride(0) / 2, 1}, bytes.location()};
}

}  // namespace

bool suits_scaled_loop(const GemmProblem& problem) {
    const Operand& input = problem.a.front();
    const Operand& first = problem.b.front();
    const auto is_like_first = [&](const Operand& weight) {
        return is_fp8_in_rows(weight, true) && has_step_scales(weight) &&
               weight.blocks->format == first.blocks->format && weight.scale.dtype() == first.scale.dtype() &&
               weight.scale.stride(1) == first.scale.stride(1);
    };
    const auto* forward = problem.epilogue<ActivationEpilogue>();
    return problem.a.size() == 1 && is_fp8_in_rows(input, false) && has_step_scales(input) &&
           size_of(input.blocks->working_type) == 2 && std::ranges::all_of(problem.b, is_like_first) &&
           (has_box_scales(first) || has_outer_scales(problem)) &&
           (forward == nullptr || !is_gated(forward->activation) ||
            (problem.quantized_gate && is_like_first(*problem.quantized_gate)));
}

GemmProblem in_pairs(GemmProblem problem) {
    const DType dtype = problem.a.front().blocks->working_type;
    problem.a = Operand(as_pairs(problem.a.front(), dtype));
    for (Operand& weight : problem.b) {
        weight = as_pairs(weight, dtype).transposed();
    }
    if (problem.quantized_gate) {
        std::get<ActivationEpilogue>(problem.d(0, 0).epilogue).gate_b =
            as_pairs(*problem.quantized_gate, dtype).transposed();
        problem.quantized_gate.reset();
    }
    return problem;
}

TileScales tile_scales(const GemmProblem& problem) {
    const Operand& first = problem.b.front();
    const std::int64_t block_out = first.blocks->format.block_out;
    const auto bytes = static_cast<int>(size_of(first.scale.dtype()));
    TileScales scales{.input = MatrixRef(problem.a.front().scale),
                      .block_shift = std::min(std::countr_zero(static_cast<std::uint64_t>(block_out)), 31),
                      .bytes = bytes,
                      .bytes_per_step = spans_k(first) ? 0 : static_cast<int>(first.scale.stride(1)) * bytes,
                      .are_outer = has_outer_scales(problem)};
    if (spans_k(problem.a.front())) {
        scales.input.column_stride = 0;
    }
    const auto scales_of = [&](const Operand& weight) {
        MatrixRef matrix(weight.scale);
        matrix.row_stride = block_out == 0 ? 0 : matrix.row_stride;
        return matrix;
    };
    std::ranges::transform(problem.b, scales.weights.begin(), scales_of);
    if (problem.quantized_gate) {
        scales.weights[1] = scales_of(*problem.quantized_gate);
    }
    return scales;
}

}  // namespace weft::detail::sm90

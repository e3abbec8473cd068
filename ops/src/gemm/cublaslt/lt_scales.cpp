#include "gemm/cublaslt/lt_scales.hpp"

#include <algorithm>

#include <cublasLt.h>

#include "cuda/cuda_support.hpp"
#include "kernels/quantize/cuda_block_scale.hpp"

namespace weft::detail {
namespace {

constexpr std::int64_t scaled_block = 128;

/// The library that the program runs with may be older than its header.
bool has_vector_modes(const Device& device) {
    return std::min<std::size_t>(CUBLAS_VERSION, cublasLtGetVersion()) >= 120900 &&
           gpu_attribute(cudaDevAttrComputeCapabilityMajor, device) == 9;
}

/// Whether it is FP8, dense along k, and in whole vectors of 16 bytes.
bool is_packed_fp8(const Operand& operand, bool is_weight) {
    return operand.blocks && operand.blocks->format.type == WeightType::fp8 &&
           operand.blocks->is_transposed == is_weight && has_aligned_rows(operand.values) &&
           operand.values.size(1) % 16 == 0 && (!is_weight || operand.values.size(0) % 16 == 0);
}

/// Allocates `copy`, and returns the job that fills it. For blocks, cuBLASLt reads the tokens' scales as
/// [k / 128, m], and a weight's as [n / 128, k / 128] with rows that are padded to 16 bytes.
ScaleCopy plan_copy(ScaleMode mode, const Operand& operand, Tensor& copy, Stream& stream) {
    const bool in_blocks = mode == ScaleMode::blocks;
    const bool in_squares = in_blocks && operand.blocks->is_transposed;
    const std::int64_t row_step = in_squares ? scaled_block : 1;
    const std::int64_t rows = mode == ScaleMode::scalars ? 1 : ceil_div(operand.values.size(0), row_step);
    const std::int64_t columns = in_blocks ? ceil_div(operand.values.size(1), scaled_block) : 1;
    copy =
        Tensor(in_squares ? Shape{rows, ceil_div(columns, 4) * 4} : Shape{columns, rows}, DType::f32, stream);
    return {.matrix = {operand.blocks->format, operand.values, operand.scale, {}},
            .row_step = row_step,
            .column_step = scaled_block,
            .rows = rows,
            .columns = columns,
            .copy = MatrixRef(in_squares ? TensorView(copy) : copy.transposed())};
}

}  // namespace

std::optional<ScaleMode> scale_mode_for(const Operand& tokens, std::span<const Operand> weights,
                                        const Device& device) {
    if (!is_packed_fp8(tokens, false) ||
        !std::ranges::all_of(weights, [](const Operand& weight) { return is_packed_fp8(weight, true); })) {
        return std::nullopt;
    }
    // A block of 0 spans its axis, and so is a multiple of any other.
    const auto weights_have = [&](auto holds) {
        return std::ranges::all_of(weights,
                                   [&](const Operand& weight) { return holds(weight.blocks->format); });
    };
    const WeightFormat& input = tokens.blocks->format;
    const bool spans_k =
        input.block_in == 0 && weights_have([](const WeightFormat& format) { return format.block_in == 0; });
    if (spans_k && input.input == InputScaling::fixed &&
        weights_have([](const WeightFormat& format) { return format.block_out == 0; })) {
        return ScaleMode::scalars;
    }
    if (!has_vector_modes(device)) {
        return std::nullopt;
    }
    if (spans_k) {
        return ScaleMode::vectors;
    }
    const bool in_blocks =
        input.block_in % scaled_block == 0 && weights_have([](const WeightFormat& format) {
            return format.block_out % scaled_block == 0 && format.block_in % scaled_block == 0;
        });
    return in_blocks ? std::optional(ScaleMode::blocks) : std::nullopt;
}

LtScales::LtScales(ScaleMode mode, const Operand& tokens, std::span<const Operand> weights, Stream& stream)
    : copies_(weights.size() + 1) {
    std::vector<ScaleCopy> jobs;
    jobs.reserve(copies_.size());
    for (std::size_t i = 0; i < copies_.size(); ++i) {
        jobs.push_back(plan_copy(mode, i == 0 ? tokens : weights[i - 1], copies_[i], stream));
    }
    launch_copy_scales(jobs, stream);
}

}  // namespace weft::detail

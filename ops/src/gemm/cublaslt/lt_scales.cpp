#include "gemm/cublaslt/lt_scales.hpp"

#include <algorithm>

#include <cublasLt.h>

#include "cuda/cuda_support.hpp"
#include "kernels/quantize/cuda_block_scale.hpp"

namespace weft::detail {
namespace {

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

/// The copy of one operand's scales. For blocks, cuBLASLt reads those of the tokens as [k / 128, m], and
/// those of a weight as [n / 128, k / 128] with rows that are padded to 16 bytes.
struct ScaleLayout {
    ScaleLayout(ScaleMode mode, const Operand& scaled)
        : operand(&scaled),
          in_squares(mode == ScaleMode::blocks && scaled.blocks->is_transposed),
          rows(mode == ScaleMode::scalars ? 1
                                          : ceil_div(scaled.values.size(0), in_squares ? scaled_block : 1)),
          columns(mode == ScaleMode::blocks ? ceil_div(scaled.values.size(1), scaled_block) : 1) {}

    static std::int64_t padded(std::int64_t count) { return ceil_div(count, 4) * 4; }
    std::int64_t elements() const { return in_squares ? rows * padded(columns) : padded(rows) * columns; }

    ScaleCopy copy_to(const TensorView& memory) const {
        const Strides strides = in_squares ? Strides{padded(columns), 1} : Strides{1, padded(rows)};
        return {.matrix = {operand->blocks->format, operand->values, operand->scale, {}},
                .row_step = in_squares ? scaled_block : 1,
                .column_step = scaled_block,
                .rows = rows,
                .columns = columns,
                .copy = MatrixRef({memory.data(), DType::f32, {rows, columns}, strides, memory.location()})};
    }

    const Operand* operand;
    bool in_squares;
    std::int64_t rows;
    std::int64_t columns;
};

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
    // Scalars have the fastest kernels, but no two weights share a call, and few rows need that to fill a
    // GPU.
    constexpr std::int64_t fewest_scalar_rows = 512;
    const bool has_vectors = has_vector_modes(device);
    if (spans_k && input.input == InputScaling::fixed &&
        (!has_vectors || tokens.size(0) >= fewest_scalar_rows) &&
        weights_have([](const WeightFormat& format) { return format.block_out == 0; })) {
        return ScaleMode::scalars;
    }
    if (!has_vectors) {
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

LtScales::LtScales(ScaleMode mode, const Operand& tokens, std::span<const Operand> weights, Stream& stream) {
    std::vector<ScaleLayout> layouts{{mode, tokens}};
    std::int64_t elements = layouts.front().elements();
    for (const Operand& weight : weights) {
        elements += layouts.emplace_back(mode, weight).elements();
    }
    memory_ = Tensor({elements}, DType::f32, stream);
    std::vector<ScaleCopy> jobs;
    Range place;
    for (const ScaleLayout& layout : layouts) {
        place = {place.end, place.end + layout.elements()};
        jobs.push_back(layout.copy_to(copies_.emplace_back(memory_.rows(place))));
    }
    launch_copy_scales(jobs, stream);
}

}  // namespace weft::detail

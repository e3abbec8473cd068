#include "gemm/sm90/streaming/launch.hpp"

#include <algorithm>

#include <weft/cuda_interop.hpp>

#include "gemm/sm90/cluster_launch.hpp"

namespace weft::detail::sm90 {
namespace {

constexpr int whole_sm_shared_bytes = 227 * 1024;
constexpr int half_sm_shared_bytes = shared_header_bytes + half_sm_stage_bytes;

/// Whether the windows can hold the scales of both weights.
bool are_scaled_alike(const GroupedOperand& first, const GroupedOperand& second) {
    return first.format == second.format && first.scales.first.dtype == second.scales.first.dtype &&
           first.scales.first.column_stride == second.scales.first.column_stride &&
           first.zero_points.first.column_stride == second.zero_points.first.column_stride;
}

ByteStack input_stack(const StreamedProduct& product) {
    const GroupedOperand& input = product.input;
    return byte_stack(input.values, 1, input.stored_rows, product.k);
}

ByteStack weight_stack(const StreamedProduct& product, int index) {
    const GroupedOperand& weight = product.weights[index];
    return byte_stack(weight.values, product.groups.count,
                      product.axes.n.ends[product.axes.gated ? 0 : index],
                      is_4_bit(weight.format.type) ? product.k / 2 : product.k);
}

}  // namespace

std::optional<StreamingLoop> StreamedProduct::loop() const {
    const GroupedOperand& first = weights[0];
    for (int index = 0; index < weight_count; ++index) {
        if (weights[index].rows_are_k || !weight_stack(*this, index).can_be_mapped() ||
            !are_scaled_alike(first, weights[index]) ||
            weights[index].values.first.dtype != first.values.first.dtype) {
            return std::nullopt;
        }
    }
    if (size_of(dtype) != 2 || !input_stack(*this).can_be_mapped() || axes.n.units > largest_grid_side) {
        return std::nullopt;
    }
    const std::int64_t run = scaled_run(first.format, k);
    const bool scales_whole_steps = run % quantized_step == 0;
    if (input.format.type == WeightType::fp8) {
        const std::int64_t input_run = scaled_run(input.format, k);
        const bool suits = first.format.type == WeightType::fp8 && scales_whole_steps &&
                           (run == 0 || first.format.block_out % box_size == 0) &&
                           (input_run == 0 || input_run == quantized_step);
        return suits ? std::optional(StreamingLoop::fp8) : std::nullopt;
    }
    if (input.values.first.dtype != dtype || run % finest_scale_block != 0) {
        return std::nullopt;
    }
    const DType scales = first.scales.first.dtype;
    switch (first.format.type) {
        case WeightType::plain:
            return first.values.first.dtype == dtype ? std::optional(StreamingLoop::half) : std::nullopt;
        case WeightType::fp8:
            return scales_whole_steps ? std::optional(StreamingLoop::fp8_weights) : std::nullopt;
        case WeightType::int4:
            return !scales_whole_steps ? StreamingLoop::int4_short_blocks
                   : scales == dtype   ? StreamingLoop::int4
                                       : StreamingLoop::int4_fine_scales;
        default:
            return scales == dtype || scales == DType::u8 ? std::optional(StreamingLoop::fp4) : std::nullopt;
    }
}

int StreamedProduct::steps() const {
    return static_cast<int>(
        ceil_div(k, weights[0].format.type == WeightType::plain ? box_size : quantized_step));
}

std::int64_t most_row_tiles(const Groups& groups, int tile_rows) {
    const std::int64_t with_rows = std::min(groups.count, groups.most_rows);
    return with_rows + (groups.most_rows - with_rows) / tile_rows;
}

void load_streaming_kernels(const Device& device) {
    for (const bool is_tall : {false, true}) {
        load_kernel(streaming_kernel_for_bf16(is_tall), whole_sm_shared_bytes, device);
        load_kernel(streaming_kernel_for_f16(is_tall), whole_sm_shared_bytes, device);
    }
}

void launch_streaming(const StreamedProduct& product, const StreamingConfig& config, Stream& stream) {
    const Device& device = stream.device();
    const CurrentGpu current(device);
    const std::int64_t row_tiles = most_row_tiles(product.groups, config.tile_rows);
    StreamingParams params{.input = make_map(input_stack(product), box_row_bytes, config.tile_rows, device),
                           .format = product.weights[0].format,
                           .loop = product.loop().value(),
                           .gathered = gathered_rows(product.input, product.k),
                           .input_scales = product.input.scales.first,
                           .groups = product.groups,
                           .n = product.axes.n,
                           .gated = product.axes.gated,
                           .tile_rows = config.tile_rows,
                           .streams_weights = product.groups.mean_rows() <= config.tile_rows,
                           .splits = config.splits,
                           .accumulate = product.accumulate,
                           .activation = product.activation,
                           .forward = product.forward,
                           .outputs = product.outputs};
    for (int index = 0; index < product.weight_count; ++index) {
        params.weights[index] = {
            make_map(weight_stack(product, index), weight_step_bytes(params.loop), box_size, device),
            product.weights[index].scales, product.weights[index].zero_points};
    }
    if (scaled_run(product.input.format, product.k) == 0) {
        params.input_scales.column_stride = 0;
    }
    params.format.block_out = std::min<std::int64_t>(params.format.block_out, INT32_MAX);
    params.format.block_in = scaled_run(params.format, product.k);
    if (params.format.block_in > 0) {
        params.scale_columns = static_cast<int>(ceil_div(product.k, params.format.block_in));
    }
    for (int split = 0; split <= config.splits; ++split) {
        params.first_steps[split] = product.steps() * split / config.splits;
    }

    const int shared_bytes = config.shares_sm ? half_sm_shared_bytes : whole_sm_shared_bytes;
    params.tables_offset = shared_bytes - row_tables_bytes - 2 * window_bytes(params.loop, config.tile_rows);
    const int stage_bytes = panel_columns * weight_step_bytes(params.loop) +
                            input_step_boxes(params.loop) * config.tile_rows * box_row_bytes;
    const int stages = std::min((params.tables_offset - shared_header_bytes) / stage_bytes, most_stages);
    // More would hold up the previous kernel's last loads. Groups are not known before that kernel has ended.
    const int prefetched_steps = product.groups.begins != nullptr ? 0 : is_4_bit(params.format.type) ? 2 : 3;
    params.layout = {stages, stages, stage_bytes, prefetched_steps};

    const bool is_tall = config.tile_rows > tallest_short_tile;
    const dim3 grid(config.splits, params.n.units, static_cast<unsigned>(row_tiles));
    ClusterLaunch(grid, config.splits, streaming_threads, shared_bytes, cuda_handle(stream))
        .run(product.dtype == DType::bf16 ? streaming_kernel_for_bf16(is_tall)
                                          : streaming_kernel_for_f16(is_tall),
             &params, device);
}

}  // namespace weft::detail::sm90

#include "gemm/sm90/grouped/launch.hpp"

#include <algorithm>

#include <weft/cuda_interop.hpp>

#include "gemm/sm90/cluster_launch.hpp"
#include "gemm/sm90/grouped/params.hpp"
#include "gemm/sm90/streaming/launch.hpp"

namespace weft::detail::sm90 {
namespace {

/// Leaves room to count rows and items in 32 bits.
constexpr std::int64_t largest_count = 1 << 29;

Axes column_axes(const GroupedProduct& product) {
    Axes axes(product.epilogue.has_gate_product(), block_rows);
    axes.n.add_part({0, product.n});
    return axes;
}

ActivationMatrices activation_matrices(const GroupedEpilogue& epilogue) {
    ActivationMatrices matrices;
    if (epilogue.kind == GroupedEpilogue::Kind::activation) {
        matrices.z = epilogue.z;
        matrices.gate = epilogue.g;
        matrices.output = epilogue.d.first;
    }
    return matrices;
}

/// Fills in the operands of the persistent kernel.
class OperandMapper {
public:
    OperandMapper(const GroupedProduct& product, GroupedParams& params, const Device& device)
        : product_(product), params_(params), device_(device) {}

    /// Returns whether the kernel can load them all.
    bool map_all() {
        auto& source = params_.source;
        if (product_.is_along_k) {
            params_.gathers_b = product_.b[0].order != nullptr;
            return (product_.a[0].order == nullptr || !params_.gathers_b) &&
                   map_rows(source.a[0][0], product_.a[0], product_.m) &&
                   map_rows(source.b[0][0], product_.b[0], product_.n);
        }
        bool can = !source.axes.gated || map_weight(source.b[0][1], product_.b[1]);
        for (int term = 0; term < product_.terms; ++term) {
            can = can && (product_.terms == 1 || product_.a[term].order == nullptr) &&
                  map_rows(source.a[0][term], product_.a[term], product_.k) &&
                  map_weight(source.b[term][0], product_.b[term]);
        }
        return can;
    }

private:
    bool map(CUtensorMap& map, const GroupedOperand& operand, const ByteStack& stack) const {
        if (operand.values.first.dtype != product_.dtype || operand.format.type != WeightType::plain ||
            !stack.can_be_mapped()) {
            return false;
        }
        map = make_map(stack, box_row_bytes, box_size, device_);
        return true;
    }

    bool map_weight(CUtensorMap& weight_map, const GroupedOperand& weight) const {
        const auto [rows, columns] =
            weight.rows_are_k ? std::pair(product_.k, product_.n) : std::pair(product_.n, product_.k);
        return map(weight_map, weight, byte_stack(weight.values, product_.groups.count, rows, columns));
    }

    bool map_rows(CUtensorMap& rows_map, const GroupedOperand& operand, std::int64_t columns) const {
        ByteStack stack = byte_stack(operand.values, 1, operand.stored_rows, columns);
        if (!stack.can_be_mapped()) {
            return false;
        }
        if (operand.order != nullptr) {
            params_.gathered = gathered_rows(operand, columns);
            if (stack.row_bytes % 16 != 0 || stack.row_stride > largest_count) {
                return false;
            }
        } else if (product_.is_along_k) {  // See GroupedParams. No box reaches past the operand's end.
            stack.matrices = std::exchange(stack.rows, box_size);
            stack.matrix_stride = stack.row_stride;
        }
        return map(rows_map, operand, stack);
    }

    const GroupedProduct& product_;
    GroupedParams& params_;
    const Device& device_;
};

/// Returns false unless the groups' results lie a whole number of rows apart.
bool place_groups_along_k(const GroupedProduct& product, GroupedParams& params) {
    const StackedMatrix& d = product.epilogue.d;
    const std::int64_t row_bytes = d.first.row_stride * size_of(d.first.dtype);
    if (row_bytes <= 0 || d.group_bytes < 0 || d.group_bytes % row_bytes != 0 ||
        (d.group_bytes / row_bytes + product.m) * product.groups.count > largest_count) {
        return false;
    }
    params.is_along_k = true;
    params.m = static_cast<int>(product.m);
    params.group_row_step = static_cast<int>(d.group_bytes / row_bytes);
    params.heavy_rows = static_cast<int>(2 * product.groups.mean_rows());
    return true;
}

EpilogueKind place_epilogue(const GroupedProduct& product, GroupedParams& params) {
    const GroupedEpilogue& epilogue = product.epilogue;
    params.outputs[0] = output_row(epilogue);
    params.has_bias = epilogue.bias || epilogue.gate_bias;
    params.accumulate = epilogue.accumulate;
    params.expert_activation = epilogue.activation;
    params.forward = activation_matrices(epilogue);
    if (epilogue.kind == GroupedEpilogue::Kind::linear) {
        return epilogue.accumulate || epilogue.d.first.dtype == DType::f32 ? EpilogueKind::add
                                                                           : EpilogueKind::store;
    }
    if (epilogue.kind == GroupedEpilogue::Kind::activation) {
        return EpilogueKind::activation;
    }
    params.backward.z = epilogue.z;
    params.backward.gate = epilogue.g;
    params.backward.z_gradient = epilogue.d.first;
    params.backward.gate_gradient = epilogue.gate_gradient;
    params.backward.output = epilogue.weighted_output;
    params.row_weights = epilogue.row_weights;
    params.weight_gradient_parts = epilogue.weight_gradient_parts;
    return EpilogueKind::activation_gradient;
}

}  // namespace

bool has_packed_results(const GroupedProduct& product) {
    const GroupedEpilogue& epilogue = product.epilogue;
    const bool may_be_f32 = epilogue.kind == GroupedEpilogue::Kind::linear;
    const auto is_packed = [&](const MatrixRef& matrix) {
        return !matrix || (matrix.aligned_rows && matrix.row_stride >= 0 && matrix.row_stride <= 1 << 24 &&
                           (matrix.dtype == product.dtype || (may_be_f32 && matrix.dtype == DType::f32)));
    };
    return size_of(product.dtype) == 2 && product.n % 8 == 0 &&
           std::max({product.n, product.k, product.groups.bounds.end, product.groups.count}) <=
               largest_count &&
           (!epilogue.row_weights || epilogue.row_weights.dtype == DType::f32) &&
           std::ranges::all_of(std::array{epilogue.d.first, epilogue.z, epilogue.g, epilogue.gate_gradient,
                                          epilogue.weighted_output},
                               is_packed);
}

OutputRow output_row(const GroupedEpilogue& epilogue) {
    return {OutputTile{.d = epilogue.d.first, .bias = epilogue.bias, .residual = {}},
            OutputTile{.d = {}, .bias = epilogue.gate_bias, .residual = {}}};
}

bool stream_groups(const GroupedProduct& product, const GpuLimits& gpu, Stream& stream) {
    const GroupedEpilogue& epilogue = product.epilogue;
    if (product.is_along_k || product.terms > 1 || epilogue.kind == GroupedEpilogue::Kind::gradient) {
        return false;
    }
    const StreamedProduct streamed{.dtype = product.dtype,
                                   .k = product.k,
                                   .groups = product.groups,
                                   .input = product.a[0],
                                   .weights = {product.b[0], product.b[1]},
                                   .weight_count = epilogue.has_gate_product() ? 2 : 1,
                                   .axes = column_axes(product),
                                   .accumulate = epilogue.accumulate,
                                   .activation = epilogue.activation,
                                   .forward = activation_matrices(epilogue),
                                   .outputs = output_row(epilogue)};
    const std::optional<StreamingLoop> loop = streamed.loop();
    if (!loop) {
        return false;
    }
    // Room for twice the mean, so that most groups read their weights once.
    const std::int64_t wanted = std::min(2 * product.groups.mean_rows(), product.groups.most_rows);
    const int tallest = *loop == StreamingLoop::half ? tallest_short_tile : most_swapped_rows;
    const int rows = *std::ranges::lower_bound(streaming_heights, std::min<std::int64_t>(wanted, tallest));
    const std::int64_t row_tiles = most_row_tiles(product.groups, rows);
    if (row_tiles > largest_grid_side) {
        return false;
    }
    launch_streaming(streamed,
                     {.tile_rows = rows,
                      .shares_sm = rows <= tallest_short_tile && row_tiles * streamed.axes.n.units > gpu.sms},
                     stream);
    return true;
}

bool tile_groups(const GroupedProduct& product, const std::vector<KernelRow>& table, const GpuLimits& gpu,
                 ClaimCounters& counters, Stream& stream) {
    const CurrentGpu current(stream.device());
    Axes axes = column_axes(product);
    axes.k.add_part({0, product.k});
    GroupedParams params{
        {.source = {axes, !product.a[0].rows_are_k, !product.b[0].rows_are_k}, .layout = {}, .order = {}}};
    params.groups = product.groups;
    params.terms = product.terms;
    params.column_tiles = ceil_div(axes.n.units, panels_per_tile);

    constexpr int pair_rows = blocks_per_pair * block_rows;
    const std::int64_t row_pairs = product.is_along_k ? product.groups.count * ceil_div(product.m, pair_rows)
                                                      : most_row_tiles(product.groups, pair_rows);
    if (row_pairs > largest_count / params.column_tiles ||
        (product.is_along_k && !place_groups_along_k(product, params)) ||
        !OperandMapper(product, params, stream.device()).map_all()) {
        return false;
    }
    params.order.items = static_cast<int>(row_pairs) * params.column_tiles;
    params.order.clusters = std::min(params.order.items, gpu.clusters[blocks_per_pair]);
    if (params.order.items > params.order.clusters) {
        params.claims = counters.next(stream);
    }

    const EpilogueKind epilogue = place_epilogue(product, params);
    params.layout = layout_for(epilogue, Config{}, panels_per_tile * panel_columns);
    const KernelRow& row = *std::ranges::find_if(table, [&](const KernelRow& one) {
        return one.tile == TileKind::grouped && one.epilogue == epilogue;
    });
    ClusterLaunch(dim3(params.order.clusters * blocks_per_pair), blocks_per_pair, row.threads,
                  row.most_shared_bytes, cuda_handle(stream))
        .run(product.dtype == DType::bf16 ? row.for_bf16 : row.for_f16, &params, stream.device());
    return true;
}

}  // namespace weft::detail::sm90

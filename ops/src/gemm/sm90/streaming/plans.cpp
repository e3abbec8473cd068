#include "gemm/sm90/streaming/plans.hpp"

#include <algorithm>

#include "gemm/problem_views.hpp"
#include "kernels/support/packed_rows.hpp"

namespace weft::detail::sm90 {
namespace {

GroupedOperand as_stored(const Operand& operand) {
    GroupedOperand stored = GroupedOperand::gathered(operand.values);
    if (operand.blocks) {
        stored.format = operand.blocks->format;
        stored.scales = StackedMatrix(operand.scale);
        stored.zero_points = StackedMatrix(operand.blocks->zero_points);
    }
    return stored;
}

DType working_type(const GemmProblem& problem) {
    const Operand& input = problem.a.front();
    return input.blocks ? input.blocks->working_type : input.values.dtype();
}

/// Whether it is the forward product of one input with quantised weights, and has results that the kernel can
/// store.
bool has_streamed_form(const GemmProblem& problem) {
    const auto is_forward_weight = [](const Operand& tile) {
        return tile.blocks && tile.blocks->is_transposed;
    };
    const Operand& input = problem.a.front();
    const auto* forward = problem.epilogue<ActivationEpilogue>();
    bool suits = problem.a.size() == 1 && (input.blocks ? !input.blocks->is_transposed : !input.scale) &&
                 problem.b.size() <= most_tiles && std::ranges::all_of(problem.b, is_forward_weight) &&
                 problem.flagged == nullptr && problem.column_sums.empty() &&
                 problem.epilogue<ActivationGradientEpilogue>() == nullptr &&
                 (forward == nullptr || !is_gated(forward->activation) ||
                  (problem.quantized_gate && is_forward_weight(*problem.quantized_gate)));
    for_each_view(problem, [&](ViewRole role, TileIndex, const TensorView& view) {
        if (view && role.extent == Extent::m_by_n && role.is_output) {
            suits =
                suits && has_packed_rows(view) &&
                (view.dtype() == working_type(problem) || (view.dtype() == DType::f32 && forward == nullptr));
        }
    });
    return suits;
}

StreamedProduct streamed_form(const GemmProblem& problem) {
    StreamedProduct product{.dtype = working_type(problem),
                            .k = problem.k(),
                            .groups = Groups::single({0, problem.m()}),
                            .input = as_stored(problem.a.front()),
                            .axes = {problem, block_rows},
                            .accumulate = problem.accumulate,
                            .outputs = make_output_row(problem, 0)};
    for (const Operand& tile : problem.b) {
        product.weights[product.weight_count++] = as_stored(tile);
    }
    if (problem.quantized_gate) {
        product.weights[product.weight_count++] = as_stored(*problem.quantized_gate);
    }
    if (const auto* forward = problem.epilogue<ActivationEpilogue>()) {
        product.activation.kind = forward->activation;
        product.forward = {*forward, problem.d.front().values};
    }
    return product;
}

class StreamingPlan final : public GemmPlan {
public:
    explicit StreamingPlan(const StreamingConfig& config) : config_(config) {}

    std::string_view name() const override { return "hopper-quantized"; }
    int variant() const override {
        return (config_.tile_rows * 16 + config_.splits) * 2 + (config_.shares_sm ? 1 : 0);
    }
    void run(const GemmProblem& problem, Stream& stream) const override {
        launch_streaming(streamed_form(problem), config_, stream);
    }

private:
    StreamingConfig config_;
};

/// A model of an H100, in microseconds, fitted to chains of an MLP's two products.
double estimate_streaming(const StreamedProduct& product, StreamingLoop loop, const StreamingConfig& config,
                          const GpuLimits& gpu) {
    constexpr double weights_rate = 2.9e6;  // Bytes in a microsecond.
    const bool is_fp8 = loop == StreamingLoop::fp8;
    const double rows = config.tile_rows;
    const double step = is_fp8 ? 0.25 + 0.003 * rows : std::max(0.38 + 0.0025 * rows, 0.0053 * rows);
    const std::int64_t tiles = most_row_tiles(product.groups, config.tile_rows) * product.axes.n.units;
    const auto waves = static_cast<double>(ceil_div(tiles, gpu.clusters[config.splits]));
    // Two blocks on an SM fill each other's waits. Few blocks of half an SM may still come to share one.
    const bool is_sparse = 2 * tiles * config.splits <= gpu.sms;
    const double slowdown = !config.shares_sm ? waves : waves > 1 ? 0.9 * waves : is_sparse ? 1.3 : 1;
    const double multiplying = slowdown * ceil_div(product.steps(), config.splits) * step;
    const double reading = static_cast<double>(product.axes.n.units) * product.steps() * panel_columns *
                           weight_step_bytes(loop) / weights_rate;

    // A block of half an SM starts beside the previous kernel, unless that has filled both halves. An FP8
    // input comes from a small kernel, beside which any block starts.
    const double start = is_fp8 ? (config.shares_sm ? 2.5 : 2) : config.shares_sm && waves <= 1 ? 1 : 4;
    const double end = 1 + rows * (config.splits > 1 ? 0.02 : 0.012);
    return std::max(multiplying, reading) + 0.3 * multiplying + start + (config.shares_sm ? 1 : waves) * end +
           0.1 * config.splits;
}

}  // namespace

std::vector<StreamingConfig> streaming_configs_for(const GemmProblem& problem, const GpuLimits& gpu) {
    if (!has_streamed_form(problem)) {
        return {};
    }
    const StreamedProduct product = streamed_form(problem);
    const std::optional<StreamingLoop> loop = product.loop();
    if (!loop) {
        return {};
    }
    const int budget = sm_budget(problem, gpu);
    std::vector<StreamingConfig> configs;
    std::int64_t tiles_before = 0;
    for (const int rows : streaming_heights) {
        const std::int64_t row_tiles = most_row_tiles(product.groups, rows);
        // Of the heights that give as many tiles, only the least is of use.
        if (row_tiles == std::exchange(tiles_before, row_tiles) || row_tiles > largest_grid_side ||
            (*loop == StreamingLoop::fp8 && rows > tallest_fp8_tile)) {
            continue;
        }
        for (int splits = 1; splits <= std::min(product.steps(), most_cluster_blocks); ++splits) {
            const bool is_within_budget =
                budget == gpu.sms || row_tiles * product.axes.n.units * splits <= budget;
            for (const bool shares_sm : {false, true}) {
                if (is_within_budget && gpu.clusters[splits] > 0 &&
                    (!shares_sm || rows <= tallest_short_tile)) {
                    configs.push_back({rows, splits, shares_sm});
                }
            }
        }
    }
    std::ranges::stable_sort(configs, {}, [&](const StreamingConfig& config) {
        return estimate_streaming(product, *loop, config, gpu);
    });
    return configs;
}

SharedPlan make_streaming_plan(const StreamingConfig& config) {
    return std::make_shared<StreamingPlan>(config);
}

ArchitectureKernels::Offer offer_streaming(const GemmProblem& problem, const GpuLimits& gpu) {
    constexpr std::size_t most_plans = 6;
    ArchitectureKernels::Offer offer{.beats_blas = problem.m() <= 1024,
                                     .beats_scaled_blas = problem.m() <= 128};
    for (const StreamingConfig& config : streaming_configs_for(problem, gpu)) {
        if (offer.plans.size() < most_plans) {
            offer.plans.push_back(make_streaming_plan(config));
        }
    }
    return offer;
}

}  // namespace weft::detail::sm90

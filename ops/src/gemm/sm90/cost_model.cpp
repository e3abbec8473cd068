#include "gemm/sm90/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace weft::detail::sm90 {

namespace {

// Times are in microseconds, and rates in bytes a microsecond.

constexpr int fitted_sms = 132;
constexpr double step_per_row = 0.00286;  // The tensor cores' time, for each row of the common operand.
constexpr double load_latency = 1.5;
constexpr double sm_rate = 139e3;
constexpr double l2_rate_for_b = 6.9e6;
constexpr double l2_rate_for_a = 22.6e6;  // Many blocks read the same lines at once.
constexpr double memory_rate = 2.88e6;
constexpr double launch = 1.7;
/// What a persistent kernel loses between other kernels, over its time in a chain of its own launches.
constexpr double after_another_kernel = 3;
constexpr double pass_rate = 3.8e6;  // An element-wise kernel's, behind the GEMM that left its input in L2.
constexpr double pass_launch = 1.3;

/// The longest of several things that overlap, and somewhat more if others come near it.
double overlapped(std::initializer_list<double> times, double sharpness) {
    double sum = 0;
    for (const double time : times) {
        sum += std::pow(time, sharpness);
    }
    return std::pow(sum, 1 / sharpness);
}

/// How a launch fills the GPU.
struct Load {
    int common_rows = 0;
    double steps = 0;  ///< Of the block that has the most.
    int blocks = 0;
    int reads_of_b = 0;
    bool shares_b = false;
    bool doubles_up = false;  ///< SMs have two blocks each.
    double overhead = 0;      ///< Before the first step and after the last.
};

Load persistent_load(const GemmProblem& problem, const Config& config, const Axes& axes,
                     const GpuLimits& gpu) {
    const bool is_wide = !config.is_swapped();
    const TileOrder order(axes, !is_wide, sm_budget(problem, gpu));
    const bool has_halves = order.items > order.tiles;
    const int common_rows = config.common_rows(order);
    // The last tile's epilogue has no products to hide behind.
    const double pieces = has_halves ? 1 : static_cast<double>(common_rows) / block_rows;
    const auto* gradient = problem.epilogue<ActivationGradientEpilogue>();
    const double per_piece = gradient == nullptr ? 0.25 : (is_gated(gradient->activation) ? 2.5 : 1.3);
    return {.common_rows = common_rows,
            .steps = axes.k.units * (order.whole_tiles > 0 ? order.waves + (has_halves ? 0.1 : 0) : 1),
            .blocks = order.clusters * blocks_per_pair,
            .reads_of_b = is_wide ? ceil_div(axes.m.units, blocks_per_pair) : axes.m.units,
            .shares_b = is_wide,
            .overhead = launch + after_another_kernel + pieces * per_piece};
}

Load split_load(const GemmProblem& problem, const Config& config, const Axes& axes, const GpuLimits& gpu) {
    const int cluster_size = config.pairing * config.splits;
    const int reads_of_b = config.shares_b ? axes.m.units / config.pairing : axes.m.units;
    const int clusters =
        reads_of_b * (config.shares_b ? axes.n.units : ceil_div(axes.n.units, config.pairing));
    const int at_once = gpu.clusters[cluster_size];
    const int waves = ceil_div(clusters, config.shares_sm ? 2 * at_once : at_once);
    const double rows_sent = static_cast<double>(std::min<std::int64_t>(config.rows, problem.m())) *
                             (config.splits - 1) / config.splits;
    // Measured to gain a little. Otherwise the model rates such a pair as it does two single blocks, which
    // come first.
    const bool shares_short_a = config.pairing > 1 && !config.shares_b && !config.shares_sm &&
                                config.rows <= most_short_rows && config.splits > 1 && axes.gated;
    return {.common_rows = config.rows,
            .steps = static_cast<double>(waves * ceil_div(axes.k.units, config.splits)),
            .blocks = clusters * cluster_size,
            .reads_of_b = reads_of_b,
            .shares_b = config.shares_b,
            .doubles_up = config.shares_sm && clusters > at_once,
            .overhead =
                waves * (launch + 0.018 * rows_sent + 0.03 * config.splits) - (shares_short_a ? 0.01 : 0)};
}

/// The bytes that the unfused plan moves in passes beside its products.
double bytes_of_passes(const GemmProblem& problem) {
    const double result = 2.0 * static_cast<double>(problem.m()) * static_cast<double>(problem.n());
    if (const auto* forward = problem.epilogue<ActivationEpilogue>()) {
        return (is_gated(forward->activation) ? 3 : 2) * result;
    }
    if (const auto* backward = problem.epilogue<ActivationGradientEpilogue>()) {
        return (is_gated(backward->activation) ? 5 : 3) * result;
    }
    // Tiles of k meet in an fp32 buffer, and cuBLASLt waits for an addend at the end of each tile.
    double bytes = problem.b.rows() > 1 ? 4 * static_cast<double>(problem.b.rows()) * result
                                        : (staged_addend(problem) ? result : 0);
    for (const ColumnSum& job : problem.column_sums) {
        bytes += static_cast<double>(job.matrix.bytes());
    }
    return bytes;
}

}  // namespace

double estimate_microseconds(const GemmProblem& problem, const Config& config, const GpuLimits& gpu) {
    const Axes axes = config.axes(problem);
    const Load load = config.splits_k() ? split_load(problem, config, axes, gpu)
                                        : persistent_load(problem, config, axes, gpu);
    const double common_bytes = load.common_rows * box_row_bytes;
    const double step = overlapped(
        {step_per_row * load.common_rows * (load.doubles_up ? 2 : 1),
         (own_bytes + common_bytes) / sm_rate * (load.doubles_up ? 2.8 : 1),
         load.blocks * (own_bytes / l2_rate_for_b / (load.shares_b ? 2 : 1) +
                        common_bytes / l2_rate_for_a * (load.shares_b ? 2 : 1)),
         load_latency / layout_for(epilogue_kind(problem, config), config, load.common_rows).stages},
        6);
    const double bytes_of_b = static_cast<double>(axes.n.units) * axes.k.units * boxes_per_panel *
                              axes.box_columns() * box_row_bytes;
    const double reading = bytes_of_b / memory_rate * (load.reads_of_b > 1 ? 1.19 : 1);
    // The next kernel starts early only on SMs that this one leaves empty. Beside this one, it slows it.
    const double late_start = config.shares_sm ? 0.9 : (2 * load.blocks > gpu.sms ? 0.77 : 0);
    return overlapped({load.steps * step, reading}, 6) + load.overhead + late_start;
}

bool fills_scaled_tiles(const GemmProblem& problem, const GpuLimits& gpu) {
    constexpr std::int64_t most_short_launch_rows = 1024;
    const std::int64_t panels = ceil_div(problem.n(), problem.quantized_gate ? box_size : panel_columns);
    return problem.m() > most_short_launch_rows && ceil_div(problem.m(), block_rows) * panels >= gpu.sms;
}

bool beats_blas(const GemmProblem& problem, const Config& config, const GpuLimits& gpu) {
    const auto m = static_cast<double>(problem.m());
    const auto n = static_cast<double>(problem.n()) * (Axes(problem, block_rows).gated ? 2 : 1);
    const auto k = static_cast<double>(problem.k());
    const double flop_rate = 733e6 * sm_budget(problem, gpu) / fitted_sms;
    const bool has_few_tiles = k >= 3 * n && m <= 384;
    const auto calls = static_cast<double>(problem.d.size() * problem.b.rows());
    const double products = overlapped({2 * (n * k + m * k + m * n) / 2.95e6, 2 * m * n * k / flop_rate}, 4) *
                                (has_few_tiles ? 1.14 : 1) +
                            2.86 * calls;
    const double bytes = bytes_of_passes(problem);
    // With many rows and nothing to fuse, the two are too near for the model to tell.
    const double margin = bytes == 0 && calls == 1 && m > 256 ? 0.96 : 1.01;
    return config.microseconds < margin * (products + (bytes > 0 ? pass_launch + bytes / pass_rate : 0));
}

}  // namespace weft::detail::sm90

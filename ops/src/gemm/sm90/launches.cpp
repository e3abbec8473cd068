#include "gemm/sm90/launches.hpp"

#include <algorithm>
#include <optional>

#include <weft/cuda_interop.hpp>

#include "gemm/sm90/cluster_launch.hpp"
#include "gemm/sm90/scaled/operands.hpp"
#include "kernels/support/packed_rows.hpp"

namespace weft::detail::sm90 {
namespace {

constexpr std::int64_t l2_bytes = std::int64_t{50} << 20;

template <int Rows, int Depth>
TileSource<Rows, Depth> source_for(const GemmProblem& problem, const Config& config, const Device& device) {
    TileSource<Rows, Depth> source(
        problem, config.axes(problem),
        !config.is_swapped() ? box_size : config.rows / (config.shares_b ? 1 : config.pairing), device);
    source.streams_b = config.streams_b;
    return source;
}

int steps_before(std::int64_t k) {
    return static_cast<int>(ceil_div(k, box_size));
}

Slices equal_splits(const GemmProblem& problem, int count) {
    Slices splits{.count = count};
    for (int split = 1; split <= count; ++split) {
        splits.first_steps[split] = steps_before(problem.k()) * split / count;
    }
    return splits;
}

/// The problem's k_slices, if it has several.
Slices slices_of(const GemmProblem& problem) {
    Slices slices{.count = filled_slices(problem), .are_rounded = !problem.slices_in_f32};
    std::ranges::transform(problem.slice_bounds, slices.first_steps.begin(), steps_before);
    slices.zero = slices.count < problem.k_slices ? 0.0F : -0.0F;  // An empty slice is a term of +0.
    return slices;
}

class Sm90Plan : public GemmPlan {
public:
    Sm90Plan(const GemmProblem& problem, const Config& config, const KernelRow& row)
        : kernel_(problem.operand_type() == DType::bf16 ? row.for_bf16 : row.for_f16),
          threads_(row.threads),
          variant_(variant_of(problem, config)) {}

    int variant() const final { return variant_; }

protected:
    void launch(void* params, dim3 grid, int cluster_size, int shared_bytes, Stream& stream) const {
        ClusterLaunch(grid, cluster_size, threads_, shared_bytes, cuda_handle(stream))
            .run(kernel_, params, stream.device());
    }

private:
    /// The tiles along m count, not their rows, which follow from m.
    static int variant_of(const GemmProblem& problem, const Config& config) {
        const int family = config.splits_k() ? 2 + config.splits : static_cast<int>(config.tile);
        const auto tiles =
            static_cast<int>(config.is_swapped() ? ceil_div(problem.m(), config.rows) : config.box_columns);
        return ((tiles * 16 + family) * 3 + config.pairing - (config.shares_b ? 0 : 1)) * 2 +
               (config.shares_sm ? 1 : 0);
    }

    const void* kernel_;
    int threads_;
    int variant_;
};

class PersistentPlan final : public Sm90Plan {
public:
    PersistentPlan(const GemmProblem& problem, const Config& config, const KernelRow& row, int sm_budget,
                   ClaimCounters& counters, const Device& device)
        : Sm90Plan(problem, config, row),
          constants_{.source = source_for<most_tiles, most_tiles>(problem, config, device),
                     .layout = {},
                     .order = {config.axes(problem), config.is_swapped(), sm_budget},
                     .streams_output = problem.d.front().values.bytes() > l2_bytes,
                     .accumulate = problem.accumulate,
                     .slices = slices_of(problem)},
          shared_bytes_(row.most_shared_bytes),
          is_scaled_(config.tile == TileKind::scaled),
          counters_(counters) {
        constants_.layout = layout_for(row.epilogue, config, config.common_rows(constants_.order));
        if (const TensorView addend = staged_addend(problem)) {
            constants_.addend = make_map(addend, box_size, device);
            constants_.has_addend = true;
        }
    }

    std::string_view name() const override {
        if (is_scaled_) {
            return "hopper-fp8";
        }
        return constants_.source.axes.m.is_scheduled ? "hopper-scheduled" : "hopper-persistent";
    }

    void run(const GemmProblem& problem, Stream& stream) const override {
        if (is_scaled_) {
            run_tiles(in_pairs(problem), tile_scales(problem), stream);
        } else {
            run_tiles(problem, {}, stream);
        }
    }

private:
    void run_tiles(const GemmProblem& problem, const TileScales& scales, Stream& stream) const {
        const CurrentGpu current(stream.device());
        PersistentParams params = constants_;
        params.scales = scales;
        params.source.retarget(problem, stream.device());
        if (params.has_addend) {
            retarget_map(params.addend, staged_addend(problem), stream.device());
        }
        for (std::size_t row = 0; row < problem.d.rows(); ++row) {
            params.outputs[row] = make_output_row(problem, row);
            params.has_bias =
                params.has_bias || std::ranges::any_of(params.outputs[row], [](const OutputTile& tile) {
                    return static_cast<bool>(tile.bias);
                });
        }
        Tensor totals;
        if (problem.k_slices > 1) {
            totals = Tensor({params.order.clusters * blocks_per_pair, panels_per_tile, totals_per_panel},
                            DType::f32, stream);
            params.totals = static_cast<float*>(totals.data());
            params.has_bias = false;  // The epilogue warps add it, after the last slice.
        }
        place_column_sums(problem, params, stream);
        if (problem.flagged != nullptr) {
            params.flags = FlagParams(*problem.flagged);
        }
        // A single wave needs no claims, unless it waits for other ranks: tiles that it owes must not wait
        // for a block to start.
        if (params.order.items > params.order.clusters || problem.flagged != nullptr) {
            params.claims = counters_.next(stream);
        }

        std::optional<BiasGradientSums> bias_gradients;
        if (const auto* forward = problem.epilogue<ActivationEpilogue>()) {
            params.activation = forward->activation;
            params.forward = {*forward, problem.d.front().values};
        } else if (const auto* backward = problem.epilogue<ActivationGradientEpilogue>()) {
            params.activation = backward->activation;
            params.backward = {*backward, problem.d.front().values};
            params.partials =
                bias_gradients.emplace(*backward, params.source.axes.m.units * epilogue_warps, stream)
                    .partials();
        }
        launch(&params, dim3(params.order.clusters * blocks_per_pair), blocks_per_pair, shared_bytes_,
               stream);
        if (bias_gradients) {
            bias_gradients->finish(stream);
        }
    }

    /// Folds the column sums that the kernel can take, and runs the others now.
    static void place_column_sums(const GemmProblem& problem, PersistentParams& params, Stream& stream) {
        for (const ColumnSum& job : problem.column_sums) {
            if (params.column_sum_count < most_tiles && are_packed_halves({job.matrix})) {
                params.column_sums[params.column_sum_count++] = {MatrixRef(job.matrix), MatrixRef(job.sums),
                                                                 job.matrix.size(0), job.matrix.size(1)};
            } else {
                column_sums(job, stream);
            }
        }
    }

    PersistentParams constants_;
    int shared_bytes_;
    bool is_scaled_;
    ClaimCounters& counters_;
};

class SplitPlan final : public Sm90Plan {
public:
    SplitPlan(const GemmProblem& problem, const Config& config, const KernelRow& row, const Device& device)
        : Sm90Plan(problem, config, row),
          constants_{
              .source = source_for<1, 1>(problem, config, device),
              .layout = layout_for(row.epilogue, config, config.rows),
              .pairing = config.pairing,
              .shares_b = config.shares_b,
              .splits = problem.k_slices > 1 && config.splits > 1 ? slices_of(problem)
                                                                  : equal_splits(problem, config.splits),
              .rows_per_split =
                  ceil_div(static_cast<int>(std::min<std::int64_t>(config.rows, problem.m())), config.splits),
              .slices = slices_of(problem),
              .accumulate = problem.accumulate},
          shared_bytes_(shared_header_bytes +
                        (config.shares_sm ? half_sm_stage_bytes : whole_sm_stage_bytes)) {}

    std::string_view name() const override { return "hopper-decode"; }

    void run(const GemmProblem& problem, Stream& stream) const override {
        const CurrentGpu current(stream.device());
        SplitParams params = constants_;
        params.source.retarget(problem, stream.device());
        params.outputs = make_output_row(problem, 0);
        if (const auto* forward = problem.epilogue<ActivationEpilogue>()) {
            params.activation = forward->activation;
            params.forward = {*forward, problem.d.front().values};
        }
        const Axes& axes = params.source.axes;
        const int cluster_size = params.pairing * params.splits.count;
        const dim3 grid(cluster_size, ceil_div(axes.m.units, params.shares_b ? params.pairing : 1),
                        ceil_div(axes.n.units, params.shares_b ? 1 : params.pairing));
        launch(&params, grid, cluster_size, shared_bytes_, stream);
    }

private:
    SplitParams constants_;
    int shared_bytes_;
};

}  // namespace

SharedPlan make_persistent_plan(const GemmProblem& problem, const Config& config, const KernelRow& row,
                                int sm_budget, ClaimCounters& counters, const Device& device) {
    return std::make_shared<PersistentPlan>(problem, config, row, sm_budget, counters, device);
}

SharedPlan make_split_plan(const GemmProblem& problem, const Config& config, const KernelRow& row,
                           const Device& device) {
    return std::make_shared<SplitPlan>(problem, config, row, device);
}

}  // namespace weft::detail::sm90

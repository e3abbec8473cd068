#include "gemm/sm90/configs.hpp"

#include <algorithm>
#include <utility>

#include "gemm/problem_views.hpp"
#include "gemm/sm90/cost_model.hpp"
#include "gemm/sm90/scaled/operands.hpp"
#include "kernels/support/packed_rows.hpp"

namespace weft::detail::sm90 {

namespace {

/// Whether SliceSumEpilogue can take a problem with slices.
bool suits_slice_sum(const GemmProblem& problem) {
    const TensorView& residual = problem.epilogue<LinearEpilogue>()->residual;
    return !problem.slices_in_f32 && problem.d.front().values.dtype() == problem.operand_type() &&
           (!residual || residual.dtype() == problem.operand_type());
}

bool suits_kernels(const GemmProblem& problem) {
    constexpr double most_outputs = 0x1p40;  // Leaves room to count tiles in 32 bits.
    if (problem.has_block_scales() || size_of(problem.operand_type()) != 2 ||
        std::max({problem.a.rows(), problem.b.rows(), problem.b.columns()}) > most_tiles ||
        static_cast<double>(problem.m()) * static_cast<double>(problem.n()) > most_outputs) {
        return false;
    }
    bool suits = true;
    for_each_view(problem, [&](ViewRole role, TileIndex, const TensorView& view) {
        if (!view) {
            return;
        }
        if (role.extent == Extent::m_by_k) {
            suits = suits && can_map(view) && is_k_major(view) == is_k_major(problem.a.front().values);
        } else if (role.extent == Extent::k_by_n) {
            suits = suits && can_map(view.transposed()) &&
                    is_k_major(view.transposed()) == is_k_major(problem.b.front().values.transposed());
        } else if (role.extent == Extent::m_by_n) {
            suits = suits && has_packed_rows(view);
        }
    });
    return suits;
}

/// About what memory delivers between two kernels; more would hold up the previous one's last loads. With
/// many rows a step takes longer than memory does, and a head start is of no use.
int steps_to_prefetch(std::int64_t m, std::int64_t readers) {
    constexpr std::int64_t bytes = std::int64_t{8} << 20;
    return static_cast<int>(
        std::clamp<std::int64_t>(bytes / (readers * panel_bytes), 2, m <= 64 ? 6 : (m <= 192 ? 4 : 2)));
}

/// Whether a swapped configuration sums as an invariant problem must: in one run, or slice by slice.
bool keeps_order(const GemmProblem& problem, const Config& config) {
    if (config.splits > 1) {
        return config.splits == filled_slices(problem);
    }
    return problem.k_slices == 1 || (config.tile == TileKind::short_split && !config.shares_sm);
}

/// Blocks that cannot share out k may be too few to keep memory busy, unless each has more loads in flight.
Config deepened(Config config, std::int64_t blocks, const GpuLimits& gpu) {
    if (2 * blocks <= gpu.sms) {
        config.stage_limit = most_deep_stages;
    }
    return config;
}

/// Those with tiles of `rows` rows.
void add_splits(std::vector<Config>& configs, const GemmProblem& problem, int rows, const GpuLimits& gpu) {
    const Axes axes(problem, rows);
    const int budget = sm_budget(problem, gpu);
    const bool is_short = rows <= most_short_rows;
    Config config{.tile = is_short ? TileKind::short_split : TileKind::tall_split, .rows = rows};
    for (const auto& [pairing, shares_b] :
         {std::pair(1, false), {blocks_per_pair, false}, {blocks_per_pair, true}}) {
        if (shares_b && axes.m.units % blocks_per_pair != 0) {
            continue;
        }
        config.pairing = pairing;
        config.shares_b = shares_b;
        config.streams_b = axes.m.units == (shares_b ? blocks_per_pair : 1);
        const std::int64_t tiles = std::int64_t{axes.m.units} *
                                   (shares_b ? axes.n.units : ceil_div(axes.n.units, pairing) * pairing);
        for (config.splits = 1; config.splits <= std::min(axes.k.units, most_cluster_blocks / pairing);
             ++config.splits) {
            for (const bool shares_sm : {false, true}) {
                const int room = shares_sm && budget == gpu.sms ? 2 * budget : budget;
                // Whole tiles may also come in waves, where each block starts while its neighbour works.
                const bool fits = tiles * config.splits <= room || (room > budget && config.splits == 1 &&
                                                                    config.streams_b && tiles <= UINT16_MAX);
                if (fits && gpu.clusters[pairing * config.splits] > 0 && (is_short || !shares_sm)) {
                    config.shares_sm = shares_sm;
                    config.prefetched_steps = steps_to_prefetch(
                        problem.m(), tiles * config.splits / (shares_b ? blocks_per_pair : 1));
                    if (!problem.policy.invariant) {
                        configs.push_back(config);
                    } else if (keeps_order(problem, config)) {
                        configs.push_back(deepened(config, tiles * config.splits, gpu));
                    }
                }
            }
        }
    }
}

}  // namespace

int sm_budget(const GemmProblem& problem, const GpuLimits& gpu) {
    const int wanted = problem.policy.max_sms > 0 ? std::min(problem.policy.max_sms, gpu.sms) : gpu.sms;
    return problem.flagged != nullptr ? std::min(wanted, problem.flagged->max_sms) : wanted;
}

int filled_slices(const GemmProblem& problem) {
    int count = problem.k_slices;
    while (count > 1 && problem.k_slice(count - 1).empty()) {
        --count;
    }
    return count;
}

TensorView staged_addend(const GemmProblem& problem) {
    const auto* linear = problem.epilogue<LinearEpilogue>();
    if (linear == nullptr || problem.d.size() > 1 || problem.k_slices > 1 ||
        (problem.accumulate && linear->residual)) {
        return {};
    }
    const TensorView& d = problem.d.front().values;
    const TensorView& addend = problem.accumulate ? d : linear->residual;
    const bool suits = addend && addend.dtype() == problem.operand_type() &&
                       d.dtype() == problem.operand_type() && is_k_major(addend) && can_map(addend);
    return suits ? addend : TensorView();
}

EpilogueKind epilogue_kind(const GemmProblem& problem, const Config& config) {
    if (problem.epilogue<ActivationEpilogue>() != nullptr) {
        return EpilogueKind::activation;
    }
    if (problem.epilogue<ActivationGradientEpilogue>() != nullptr) {
        return EpilogueKind::activation_gradient;
    }
    if (problem.flagged != nullptr && problem.flagged->kind == FlaggedLaunch::Kind::scatter) {
        return EpilogueKind::scatter;
    }
    if (problem.k_slices > 1) {
        return config.splits > 1 ? EpilogueKind::store : EpilogueKind::slice_sum;
    }
    const bool adds =
        problem.accumulate || std::ranges::any_of(problem.d, [](const Output& tile) {
            return std::get<LinearEpilogue>(tile.epilogue).residual || tile.values.dtype() == DType::f32;
        });
    return adds && !config.splits_k() && !staged_addend(problem) ? EpilogueKind::add : EpilogueKind::store;
}

StageLayout layout_for(EpilogueKind epilogue, const Config& config, int common_rows) {
    constexpr int largest_stage = own_bytes + panels_per_tile * panel_bytes;
    const int stage_bytes = own_bytes + common_rows * box_row_bytes;
    const bool queues_saved = epilogue == EpilogueKind::activation_gradient;
    const int room = (config.shares_sm ? half_sm_stage_bytes : whole_sm_stage_bytes) -
                     (queues_saved ? saved_queue_bytes : 0);
    const int stages = std::min(room / stage_bytes, config.stage_limit);
    if (queues_saved && stages < whole_sm_stage_bytes / largest_stage) {
        return {stages + 1, stages, largest_stage, config.prefetched_steps};
    }
    return {stages, stages, stage_bytes, config.prefetched_steps};
}

bool suits_scaled_tiles(const GemmProblem& problem) {
    if (!suits_scaled_loop(problem) || problem.flagged != nullptr || !problem.column_sums.empty()) {
        return false;
    }
    const GemmProblem pairs = in_pairs(problem);
    const EpilogueKind epilogue = epilogue_kind(pairs, {});
    return suits_kernels(pairs) && (epilogue == EpilogueKind::store || epilogue == EpilogueKind::activation);
}

std::vector<Config> configs_for(const GemmProblem& problem, const GpuLimits& gpu) {
    if (!suits_kernels(problem) || (problem.flagged != nullptr && !FlagParams::suit(problem))) {
        return {};
    }
    std::vector<Config> configs{Config{}};
    const EpilogueKind epilogue = epilogue_kind(problem, configs.front());
    if (problem.k_slices > 1 && !suits_slice_sum(problem)) {
        configs.clear();
    }
    const bool may_swap =
        problem.flagged == nullptr && problem.a.rows() == 1 && is_k_major(problem.a.front().values);
    const bool may_split =
        problem.b.rows() == 1 && problem.column_sums.empty() && epilogue != EpilogueKind::activation_gradient;
    const std::int64_t m = problem.m();
    for (int rows = swapped_row_step; may_swap && rows <= most_swapped_rows; rows += swapped_row_step) {
        // Of the heights that give as many tiles, only the least is of use.
        const bool is_least =
            rows == swapped_row_step || ceil_div(m, rows - swapped_row_step) > ceil_div(m, rows);
        if (epilogue == EpilogueKind::activation &&
            (rows == fewest_persistent_rows || (rows > fewest_persistent_rows && is_least))) {
            configs.push_back({.tile = TileKind::swapped, .rows = rows, .streams_b = m <= rows});
        }
        if (may_split && is_least) {
            add_splits(configs, problem, rows, gpu);
        }
    }
    if (may_swap && Axes(problem, block_rows).gated && is_k_major(problem.b.front().values.transposed())) {
        for (const int columns : {slim_box, slimmer_box}) {
            configs.push_back({.tile = TileKind::slim, .box_columns = columns});
        }
    }
    for (Config& config : configs) {
        config.microseconds = estimate_microseconds(problem, config, gpu);
    }
    std::ranges::stable_sort(configs, {}, &Config::microseconds);
    return configs;
}

}  // namespace weft::detail::sm90

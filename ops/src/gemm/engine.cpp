#include "gemm/engine.hpp"

#include <algorithm>
#include <functional>

#include "aliasing.hpp"
#include "gemm/autotuning.hpp"
#include "gemm/dequantizing_plan.hpp"
#include "gemm/flagged_schedule.hpp"
#include "gemm/invariant/padded_plan.hpp"
#include "gemm/invariant/sliced_plan.hpp"
#include "gemm/problem_views.hpp"
#include "gemm/quantized_output.hpp"
#include "kernels/quantize/block_scale_kernels.hpp"

namespace weft::detail {

namespace {

void add_schedule(PlanKey& key, const FlaggedLaunch& launch, const GemmProblem& problem) {
    key.add(launch.kind);
    key.add(launch.max_sms);
    key.add(same_view(problem.d.front().values, launch.buffer));
    key.add(launch.segments.size());
    for (const FlaggedSegment& segment : launch.segments) {
        key.add(segment.rows.begin);
        key.add(segment.rows.end);
        key.add(segment.destination);
    }
    key.add(launch.sum.has_value());
    if (launch.sum) {
        for (const FlaggedPartial& partial : launch.sum->partials) {
            key.add(partial.slot);
        }
    }
}

void add_format(PlanKey& key, const Operand& operand) {
    key.add(operand.blocks.has_value());
    if (const auto& blocks = operand.blocks) {
        key.add(blocks->format.type);
        key.add(blocks->format.block_out);
        key.add(blocks->format.block_in);
        key.add(blocks->format.zero_points);
        key.add(blocks->format.input);
        key.add(blocks->working_type);
        key.add(blocks->is_transposed);
    }
}

void add_quantization(PlanKey& key, const GemmProblem& problem) {
    for (const Grid<Operand>* grid : {&problem.a, &problem.b}) {
        for (const Operand& tile : *grid) {
            add_format(key, tile);
        }
    }
    key.add(problem.quantized_gate.has_value());
    if (problem.quantized_gate) {
        add_format(key, *problem.quantized_gate);
    }
    key.add(problem.quantized_output.has_value());
    if (problem.quantized_output) {
        key.add(problem.quantized_output->scaling);
    }
}

PlanKey key_of(const GemmProblem& problem, PlanKey::Sizes sizes) {
    PlanKey key(sizes);
    key.add(problem.policy);
    key.add(problem.accumulate);
    key.add(problem.a.rows());
    key.add(problem.b.rows());
    key.add(problem.b.columns());
    key.add(problem.d.front().epilogue.index());
    if (const auto* forward = problem.epilogue<ActivationEpilogue>()) {
        key.add(forward->activation);
    } else if (const auto* backward = problem.epilogue<ActivationGradientEpilogue>()) {
        key.add(backward->activation);
        key.add(same_view(backward->pre_activation, problem.d.front().values));
    }
    add_quantization(key, problem);
    for_each_view(problem, [&](ViewRole, TileIndex, const TensorView& view) { key.add(view); });
    key.add(problem.column_sums.size());
    if (problem.k_slices > 1) {
        key.add(problem.k_slices);  // Their bounds follow from k.
        key.add(problem.slices_in_f32);
    }
    key.add(problem.flagged != nullptr);
    if (problem.flagged != nullptr) {
        add_schedule(key, *problem.flagged, problem);
    }
    return key;
}

}  // namespace

const SharedPlan& general_plan(const GemmProblem& problem) {
    return problem.has_block_scales() && !problem.d.empty() ? dequantizing_plan() : unfused_plan();
}

SharedPlan GemmEngine::plan(const GemmProblem& problem, Stream& stream) {
    if (SharedPlan found = direct_plan(problem, stream); found || problem.flagged != nullptr) {
        return found;
    }
    return with_quantized_output(
        problem.k_slices > 1 ? sliced_plan(problem, stream) : padded_plan(problem, stream), problem);
}

SharedPlan GemmEngine::direct_plan(const GemmProblem& problem, Stream& stream) {
    if (problem.k_slices > 1 && !problem.d.empty() && (problem.has_block_scales() || problem.k() == 0)) {
        return nullptr;
    }
    if (problem.has_block_scales() || problem.quantized_output) {
        BlockScaleKernels::of(stream.device());
    }
    if (problem.has_empty_axis()) {
        return problem.flagged != nullptr ? nullptr : with_quantized_output(general_plan(problem), problem);
    }
    const PlanKey key = key_of(problem, PlanKey::Sizes::exact);
    std::optional<Entry> entry = by_exact_shape_.find(key);
    if (!entry || (entry->is_provisional && may_tune(stream))) {
        entry = choose(problem, stream);
        if (entry->plan) {
            entry->plan->prepare(problem, stream);
            // The plans of its panels may have been taken by rule.
            entry->is_provisional |= problem.has_block_scales() && !may_tune(stream);
        }
        by_exact_shape_.insert(key, *entry);
    }
    return std::move(entry->plan);
}

GemmEngine::Entry GemmEngine::choose(const GemmProblem& problem, Stream& stream) {
    GemmPlans plans = candidates(problem, stream.device());
    if (plans.empty()) {
        return {};
    }
    for (SharedPlan& plan : plans) {
        plan = with_quantized_output(plan, problem);
    }
    // A flagged launch cannot be tried out: it would wait for the other ranks.
    if (problem.flagged != nullptr || !needs_warm_up()) {
        return {plans.front()};
    }
    PlanKey size_class = key_of(problem, PlanKey::Sizes::approximate);
    // The rule sees exact sizes. Without this, its choice would depend on which size of a class came first.
    size_class.add(std::hash<std::string_view>()(plans.front()->name()));
    size_class.add(plans.front()->variant());
    if (const std::optional<Winner> winner = by_size_class_.find(size_class)) {
        const auto found = std::ranges::find_if(plans, [&](const SharedPlan& plan) {
            return plan->name() == winner->name && plan->variant() == winner->variant;
        });
        return {found != plans.end() ? *found : plans.front()};
    }
    if (!may_tune(stream)) {
        return {.plan = plans.front(), .is_provisional = true};
    }
    const SharedPlan best = autotune(problem, plans, stream);
    by_size_class_.insert(size_class, {best->name(), best->variant()});
    return {best};
}

bool GemmEngine::may_tune(const Stream& stream) const {
    return tuning_pauses_ == 0 && !stream.backend().is_capturing();
}

}  // namespace weft::detail

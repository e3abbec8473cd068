#include "gemm/engine.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "gemm/problem_views.hpp"
#include "gemm/rehearsal.hpp"

namespace weft::detail {

namespace {

PlanKey key_of(const GemmTask& task, const std::vector<GemmPlan>& plans) {
    PlanKey key(PlanKey::Sizes::approximate);
    key.add(task.policy);
    key.add(task.accumulate);
    key.add(task.a.size());
    key.add(task.b.size());
    key.add(task.epilogues[0][0].index());
    key.add(task.column_sums.size());
    key.add(plans.size());
    // The rule sees exact sizes. Without this, its choice would depend on which size of a class came first.
    key.add(std::hash<std::string_view>()(plans.front().name));
    if (const auto* forward = task.epilogue<ActivationEpilogue>()) {
        key.add(forward->activation);
    } else if (const auto* backward = task.epilogue<ActivationGradientEpilogue>()) {
        key.add(backward->activation);
        key.add(same_view(backward->pre_activation, task.d[0][0]));
    }
    for_each_view(task, [&](ViewRole, TileIndex, const TensorView& view) { key.add(view); });
    return key;
}

/// Below this a GEMM takes about as long as its launch, whatever the plan.
bool is_worth_tuning(const GemmTask& task) {
    constexpr std::int64_t narrowest_tile = 64;
    constexpr double fewest_products = 1 << 27;
    const auto padded = [&](std::int64_t size) {
        return static_cast<double>(std::max(size, narrowest_tile));
    };
    return padded(task.m()) * padded(task.n()) * static_cast<double>(task.k()) >= fewest_products;
}

}  // namespace

Engine& Engine::of(const Device& device) {
    return device.backend().attachment<Engine>(
        [&] { return device.kind() == DeviceKind::cuda ? make_cuda_engine(device) : make_cpu_engine(); });
}

GemmPlan Engine::plan(const GemmTask& task, Stream& stream) {
    if (task.has_empty_axis()) {
        return unfused_plan;
    }
    const std::vector<GemmPlan> plans = candidates(task);
    if (!needs_rehearsal()) {
        return plans.front();
    }
    const PlanKey key = key_of(task, plans);
    if (const std::optional<std::string_view> name = chosen_.find(key)) {
        const auto found = std::find_if(plans.begin(), plans.end(),
                                        [&](const GemmPlan& plan) { return plan.name == *name; });
        return found != plans.end() ? *found : plans.front();
    }
    if (tuning_pauses_ > 0 || stream.backend().is_capturing()) {
        return plans.front();
    }
    const GemmPlan best = rehearse(task, plans, stream);
    chosen_.insert(key, best.name);
    return best;
}

std::optional<GemmPlan> Engine::flagged_plan(const GemmTask& task) {
    if (task.has_empty_axis()) {
        return std::nullopt;
    }
    const std::vector<GemmPlan> plans = candidates(task);
    return plans.empty() ? std::nullopt : std::optional(plans.front());
}

GemmPlan Engine::rehearse(const GemmTask& task, const std::vector<GemmPlan>& plans, Stream& stream) {
    try {
        ScratchTask scratch(task, stream);
        if (!task.policy.tune || !is_worth_tuning(task)) {
            plans.front().run(*this, scratch.task, stream);
            return plans.front();
        }
        scratch.task.is_rehearsal = true;
        for (const GemmPlan& plan : plans) {
            plan.run(*this, scratch.task, stream);
        }
        scratch.task.is_rehearsal = false;
        // A run timed alone cannot show what a plan gains by overlapping its launch, and the rule allows for
        // that.
        constexpr double head_start = 4e-6;
        const auto run = [&](std::size_t i) { plans[i].run(*this, scratch.task, stream); };
        return plans[fastest(plans.size(), stream, run, head_start)];
    } catch (const OutOfMemory&) {
        return plans.front();  // The real task may still fit.
    }
}

TuningPause::TuningPause(Device device) : device_(std::move(device)) {
    Engine::of(device_).count_tuning_pauses(1);
}

TuningPause::~TuningPause() {
    Engine::of(device_).count_tuning_pauses(-1);
}

}  // namespace weft::detail

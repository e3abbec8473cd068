#include "gemm/prepared_gemm.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include <weft/fill.hpp>
#include <weft/trace_scope.hpp>

#include "gemm/engine.hpp"
#include "gemm/problem_views.hpp"
#include "gemm/validate.hpp"
#include "sum.hpp"

namespace weft::detail {

namespace {

void validate_schedule(const Check& check, const GemmProblem& problem, const RowSchedule& schedule) {
    check.that(problem.a.size() == 1, "a schedule needs a single tile along m");
    std::vector<Range> ranges(schedule.steps().begin(), schedule.steps().end());
    std::erase_if(ranges, [](Range range) { return range.empty(); });
    std::sort(ranges.begin(), ranges.end(), [](Range left, Range right) { return left.begin < right.begin; });
    std::int64_t covered = 0;
    for (const Range range : ranges) {
        check.that(range.begin == covered && range.size() > 0,
                   "the schedule must cover each row once, but has {} after row {}", range, covered);
        covered = range.end;
    }
    const std::int64_t rows = problem.a[0][0].size(0);
    check.that(covered == rows, "the schedule covers {} rows, but a has {}", covered, rows);
}

GemmProblem rows_of(GemmProblem problem, Range rows) {
    for_each_view(problem, [&](ViewRole role, TileIndex, TensorView& view) {
        if (role.extent != Extent::k_by_n && role.extent != Extent::n && role.extent != Extent::one) {
            view = view.rows(rows.empty() ? Range{} : rows);
        }
    });
    return problem;
}

/// A bias gradient that the steps of a schedule add up in fp32, so that it is rounded once.
struct RunningSum {
    Tensor partial;
    TensorView total;
    bool accumulate = false;

    void finish(Stream& stream) const {
        const Shape row{1, total.size(0)};
        sum_in_order(std::array{partial.reshaped(row), accumulate ? total.reshaped(row) : TensorView()},
                     total.reshaped(row), stream);
    }
};

std::vector<RunningSum> redirect_bias_gradients(GemmProblem& problem, Stream& stream) {
    std::vector<RunningSum> sums;
    auto* epilogue = problem.epilogues.empty()
                         ? nullptr
                         : std::get_if<ActivationGradientEpilogue>(problem.epilogues[0].data());
    if (epilogue != nullptr) {
        const bool accumulate = std::exchange(epilogue->accumulate_bias_gradients, true);
        for (TensorView* gradient : {&epilogue->bias_gradient, &epilogue->gate_bias_gradient}) {
            if (*gradient) {
                sums.push_back({Tensor(gradient->shape(), DType::f32, stream), *gradient, accumulate});
                *gradient = sums.back().partial;
            }
        }
    }
    return sums;
}

}  // namespace

struct PreparedGemm::Steps {
    void add(GemmProblem problem, Stream& stream) {
        tasks.emplace_back(std::move(problem));
        plans.push_back(engine->plan(tasks.back(), stream));
    }

    /// Takes the problem if one launch can run all of `flagged`.
    bool add_as_one_launch(const GemmProblem& problem, FlaggedSchedule& flagged) {
        GemmTask task(problem, flagged.flagged_launch());
        if (const std::optional<GemmPlan> plan = engine->flagged_plan(task)) {
            tasks.push_back(std::move(task));
            plans.push_back(*plan);
            one_launch = &flagged;
        }
        return one_launch != nullptr;
    }

    void launch(std::size_t step, std::string_view name, Stream& stream) const {
        const TraceScope scope(name, stream);
        plans[step].run(*engine, tasks[step], stream);
    }

    Engine* engine = nullptr;
    FlaggedSchedule* one_launch = nullptr;
    RowSchedule* schedule = nullptr;
    std::vector<GemmTask> tasks;  // One per step of the schedule, or just one.
    std::vector<GemmPlan> plans;
    std::vector<RunningSum> running_sums;
};

PreparedGemm::PreparedGemm(const Check& check, GemmProblem problem, Stream& stream, RowSchedule* schedule)
    : steps_(std::make_unique<Steps>()) {
    validate(check, problem);
    steps_->engine = &Engine::of(stream.device());
    steps_->schedule = schedule;
    if (schedule != nullptr) {
        validate_schedule(check, problem, *schedule);
    }
    if (auto* flagged = dynamic_cast<FlaggedSchedule*>(schedule);
        flagged != nullptr && steps_->add_as_one_launch(problem, *flagged)) {
        return;
    }
    if (schedule == nullptr || schedule->steps().size() <= 1) {
        steps_->add(std::move(problem), stream);
        return;
    }
    steps_->running_sums = redirect_bias_gradients(problem, stream);
    for (const Range rows : schedule->steps()) {
        steps_->add(rows_of(problem, rows), stream);
    }
}

PreparedGemm::PreparedGemm(PreparedGemm&& other) noexcept = default;
PreparedGemm& PreparedGemm::operator=(PreparedGemm&& other) noexcept = default;
PreparedGemm::~PreparedGemm() = default;

void PreparedGemm::run(Stream& stream) {
    if (steps_->one_launch != nullptr) {
        steps_->one_launch->before_launch(stream);
        steps_->launch(0, "gemm on flags", stream);
        steps_->one_launch->after_launch(stream);
        return;
    }
    RowSchedule* schedule = steps_->schedule;
    for (const RunningSum& sum : steps_->running_sums) {
        fill(sum.partial, 0, stream);
    }
    if (schedule != nullptr) {
        schedule->start(stream);
    }
    for (std::size_t step = 0; step < steps_->tasks.size(); ++step) {
        const bool scheduled = schedule != nullptr && step < schedule->steps().size();
        if (scheduled) {
            schedule->acquire(step, stream);
        }
        steps_->launch(step, "gemm", stream);
        if (scheduled) {
            schedule->release(step, stream);
        }
    }
    for (const RunningSum& sum : steps_->running_sums) {
        sum.finish(stream);
    }
}

std::string PreparedGemm::describe() const {
    return std::string(steps_->plans.front().name);
}

}  // namespace weft::detail

#include "gemm/prepared_gemm.hpp"

#include <array>
#include <utility>

#include <weft/fill.hpp>
#include <weft/trace_scope.hpp>

#include "aliasing.hpp"
#include "gemm/engine.hpp"
#include "gemm/flagged_schedule.hpp"
#include "gemm/problem_views.hpp"
#include "sum.hpp"

namespace weft::detail {

void PreparedGemm::Launch::choose_plan(Stream& stream) {
    problem.simplify();
    plan = GemmEngine::of(stream.device()).plan(problem, stream);
}

PreparedGemm::PreparedGemm(const GemmProblem& problem, Stream& stream, RowSchedule* schedule)
    : schedule_(schedule), first_{problem} {
    if (FlaggedSchedule* flagged = FlaggedSchedule::of(schedule)) {
        first_.problem.flagged = &flagged->flagged_launch();
        first_.choose_plan(stream);
        if (first_.plan) {
            return;
        }
        const bool writes_buffer = same_view(problem.d.front().values, first_.problem.flagged->buffer);
        first_.problem = problem;
        if (writes_buffer) {
            first_.problem.d.front().values = flagged->buffer_for_steps(stream);
        }
    }
    if (schedule != nullptr && schedule->steps().size() > 1) {
        split_into_steps(stream);
    } else {
        first_.choose_plan(stream);
    }
}

void PreparedGemm::split_into_steps(Stream& stream) {
    GemmProblem whole = first_.problem;
    if (auto* epilogue = std::get_if<ActivationGradientEpilogue>(&whole.d.front().epilogue)) {
        const bool accumulate = std::exchange(epilogue->accumulate_bias_gradients, true);
        for (TensorView* gradient : {&epilogue->bias_gradient, &epilogue->gate_bias_gradient}) {
            if (*gradient) {
                running_sums_.push_back(
                    {Tensor(gradient->shape(), DType::f32, stream), *gradient, accumulate});
                *gradient = running_sums_.back().partial;
            }
        }
    }
    const std::span<const Range> steps = schedule_->steps();
    later_.resize(steps.size() - 1);
    for (std::size_t step = 0; step < steps.size(); ++step) {
        Launch& launch = step == 0 ? first_ : later_[step - 1];
        launch.problem = rows_of(whole, steps[step]);
        launch.choose_plan(stream);
    }
}

void PreparedGemm::run(Stream& stream) {
    const auto queue = [&](const Launch& launch, std::string_view name) {
        const TraceScope scope(name, stream);
        launch.plan->run(launch.problem, stream);
    };
    if (first_.problem.flagged != nullptr) {
        FlaggedSchedule& flagged = *FlaggedSchedule::of(schedule_);
        flagged.before_launch(stream);
        queue(first_, "gemm on flags");
        flagged.after_launch(stream);
        return;
    }
    for (const RunningSum& sum : running_sums_) {
        fill(sum.partial, 0, stream);
    }
    if (schedule_ != nullptr) {
        schedule_->start(stream);
    }
    for (std::size_t step = 0; step <= later_.size(); ++step) {
        const bool scheduled = schedule_ != nullptr && step < schedule_->steps().size();
        if (scheduled) {
            schedule_->acquire(step, stream);
        }
        queue(step == 0 ? first_ : later_[step - 1], "gemm");
        if (scheduled) {
            schedule_->release(step, stream);
        }
    }
    for (const RunningSum& sum : running_sums_) {
        const Shape row{1, sum.total.size(0)};
        const TensorView total = sum.total.reshaped(row);
        sum_in_order(std::array{sum.partial.reshaped(row), sum.accumulate ? total : TensorView()}, total,
                     stream);
    }
}

TuningPause::TuningPause(Device device) : device_(std::move(device)) {
    GemmEngine::of(device_).count_tuning_pauses(1);
}

TuningPause::~TuningPause() {
    GemmEngine::of(device_).count_tuning_pauses(-1);
}

}  // namespace weft::detail

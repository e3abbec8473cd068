#pragma once

// The form of gemm that layers use: on grids of tiles, and split into a phase that may block and one that
// only queues work.

#include <memory>
#include <string>

#include "check.hpp"
#include "gemm/problem.hpp"

namespace weft::detail {

/// A validated problem with its plans chosen and its kernels loaded.
///
/// Construction may tune, and so wait on the host, but touches none of the problem's memory. Construct every
/// GEMM of a step before starting its communication. The views and the schedule must outlive run().
class PreparedGemm {
public:
    /// With a schedule, a and d have one grid row, whose rows the schedule orders.
    PreparedGemm(const Check& check, GemmProblem problem, Stream& stream, RowSchedule* schedule = nullptr);
    PreparedGemm(PreparedGemm&& other) noexcept;
    PreparedGemm& operator=(PreparedGemm&& other) noexcept;
    ~PreparedGemm();

    /// Queues the work, running the whole schedule if there is one. Never waits on the host.
    void run(Stream& stream);

    /// The name of the plan; with a schedule, of the first step's.
    std::string describe() const;

private:
    struct Steps;
    std::unique_ptr<Steps> steps_;
};

/// While one exists, GEMMs on the device that meet a new shape take a plan by rule and do not tune. Pipelines
/// hold one around a user's callback, where communication is in flight.
class TuningPause {
public:
    explicit TuningPause(Device device);
    TuningPause(const TuningPause&) = delete;
    TuningPause& operator=(const TuningPause&) = delete;
    ~TuningPause();

private:
    Device device_;
};

/// sums [n] (+)= the column sums of matrix [m, n], in fp32 and in the order of LinearEpilogue::a_row_sums.
/// For a bias gradient whose weight gradient is not wanted. Any compute types and strides.
void column_sums(const TensorView& matrix, const TensorView& sums, bool accumulate, Stream& stream);

/// The element-wise half of an ActivationEpilogue: output = f(z), or f(gate) * z. All are [m, n] and of one
/// type.
void activate(Activation activation, const TensorView& z, const TensorView& gate, const TensorView& output,
              Stream& stream);

}  // namespace weft::detail

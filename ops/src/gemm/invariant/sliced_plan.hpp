#pragma once

#include "gemm/plan.hpp"

namespace weft::detail {

/// The input features `k` of a matrix as it is stored, [out, in] or [tokens, features], or of a stack of
/// such. They begin and end with blocks of the format, or with the matrix.
struct StoredColumns {
    StoredColumns(const WeightFormat& format, Range k) : format_(format), k_(k) {}

    TensorView of_values(const TensorView& values) const;
    /// Also for zero points. Either may be absent.
    TensorView of_scales(const TensorView& scales) const;

private:
    WeightFormat format_;
    Range k_;
};

/// term = some `rows` of a times b, summed over the part `k` alone. Block scales lie as in a layer's forward.
GemmProblem slice_problem(const Operand& a, const Operand& b, Range rows, Range k, const TensorView& term,
                          const GemmPolicy& policy);

/// Runs a problem of several k_slices on any device: for a chunk of rows at a time, a GEMM for each slice
/// and then their sum. Chooses the plans of those GEMMs now.
SharedPlan sliced_plan(const GemmProblem& problem, Stream& stream);

}  // namespace weft::detail

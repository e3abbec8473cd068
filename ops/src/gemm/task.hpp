#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "gemm/flagged_schedule.hpp"
#include "gemm/problem.hpp"

namespace weft::detail {

/// sums [n] (+)= the column sums of matrix [m, n].
struct ColumnSum {
    TensorView matrix{};
    TensorView sums{};
    bool accumulate = false;
};

/// A valid problem in the form that plans run.
///
/// Every tile of d has an epilogue. With linear epilogues, empty tiles are gone (so d may have no tiles, and
/// k is 0 only if it is so in all), neighbours in memory are merged, and a plain product has been turned so
/// that d is not column-major. Row sums have moved to `column_sums`.
struct GemmTask : GemmProblem {
    explicit GemmTask(GemmProblem problem, std::optional<FlaggedLaunch> launch = {});

    DType operand_type() const { return a[0][0].dtype(); }
    /// Null unless the task has tiles, and epilogues of this kind.
    template <class Kind>
    const Kind* epilogue(std::size_t row = 0, std::size_t column = 0) const {
        return d.empty() ? nullptr : std::get_if<Kind>(&epilogues[row][column]);
    }

    // Sizes over all tiles.
    std::int64_t m() const;
    std::int64_t n() const;
    std::int64_t k() const;
    bool has_empty_axis() const { return m() == 0 || n() == 0 || k() == 0; }

    std::vector<ColumnSum> column_sums;
    /// A schedule that the plan must run by itself. Such a task is never turned.
    std::optional<FlaggedLaunch> flagged;
    /// The tensors are scratch copies, so a plan may tune its parts on them.
    bool is_rehearsal = false;
};

/// How BLAS sees a matrix: one axis is dense, and the other steps by at least that axis's size.
struct BlasLayout {
    bool row_major;
    std::int64_t leading;
};

/// Prefers row-major where both fit; nothing if BLAS cannot take the matrix as it is.
std::optional<BlasLayout> blas_layout(const TensorView& matrix);

inline bool is_row_major(const TensorView& matrix) {
    const std::optional<BlasLayout> layout = blas_layout(matrix);
    return layout && layout->row_major;
}

}  // namespace weft::detail

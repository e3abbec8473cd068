#pragma once

// The one description of a GEMM, from validation to launch.

#include <array>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include <weft/gemm.hpp>

#include "gemm/grid.hpp"
#include "gemm/invariant/slices.hpp"
#include "gemm/operand.hpp"
#include "kernels/column_sums/kernels.hpp"

namespace weft::detail {

struct FlaggedLaunch;

/// Extends `first` over `second` if that continues it along `axis` in memory. Two absent views join too.
bool join_views(TensorView& first, const TensorView& second, int axis);

/// A tile of the result, and what becomes of its product.
struct Output {
    /// Only for a LinearEpilogue with no vectors.
    Output transposed() const {
        return {values.transposed(),
                LinearEpilogue{.residual = std::get<LinearEpilogue>(epilogue).residual.transposed()}};
    }

    TensorView values{};
    Epilogue epilogue{};
};

/// An activation's output d as the next GEMM's quantised input: the tensors of an InputQuantization of d.
struct QuantizedOutput {
    InputScaling scaling = InputScaling::token;
    TensorView values{};
    TensorView scales{};
    TensorView fixed_scale{};  ///< Only for InputScaling::fixed.
};

/// d(i, j) = its epilogue of the sum over l of a(i, l) b(l, j).
///
/// Several weights are one problem: a row of b and d tiles forward, several k tiles for dx, and a column of a
/// and d tiles for the weight gradients. Activation epilogues need 1 x 1 grids, and a_row_sums a single k
/// tile.
struct GemmProblem {
    /// Brings a valid problem into the form that plans run. With linear epilogues, row sums move to
    /// `column_sums`, empty tiles go (so d may have no tiles, and k is 0 only if it is so in all), neighbours
    /// in memory merge, and unless it is flagged a plain product is turned so that d is not column-major.
    void simplify();

    DType operand_type() const { return a.front().values.dtype(); }
    /// Null unless d has tiles, and epilogues of this kind.
    template <class Kind>
    const Kind* epilogue(std::size_t row = 0, std::size_t column = 0) const {
        return d.empty() ? nullptr : std::get_if<Kind>(&d(row, column).epilogue);
    }

    // Sizes over all tiles.
    std::int64_t m() const;
    std::int64_t n() const;
    std::int64_t k() const;
    bool has_empty_axis() const { return m() == 0 || n() == 0 || k() == 0; }
    /// Whether an operand has a scale for each block. Then a has one grid row, and there are no row sums.
    bool has_block_scales() const;

    /// Cuts k as slice_range() does.
    void cut_into_slices(bool in_f32);
    /// The part of k that one of the `k_slices` has, if there are several. It may be empty.
    Range k_slice(int slice) const { return {slice_bounds[slice], slice_bounds[slice + 1]}; }

    Grid<Operand> a{};
    Grid<Operand> b{};
    Grid<Output> d{};
    bool accumulate = false;
    GemmPolicy policy{};
    /// Stands for the gate_b of an ActivationEpilogue, which can only be a plain view and is then absent.
    std::optional<Operand> quantized_gate{};
    /// Only with an ActivationEpilogue. Then nothing else reads d, and a plan may leave it unwritten.
    std::optional<QuantizedOutput> quantized_output{};

    // Set on the way to a plan.

    std::vector<ColumnSum> column_sums{};
    /// A schedule that the plan must run by itself. Its pipeline owns it.
    const FlaggedLaunch* flagged = nullptr;
    /// The tensors are scratch copies, so a plan may tune its BLAS calls on them.
    bool tunes_blas = false;

    // With several slices, each one's fp32 sum is rounded to the working type, or stays in f32. d is then
    // those in order, the bias and the residual, with the bits of sum_in_order. An empty slice is a term of
    // +0. Only for 1 x 1 grids with a LinearEpilogue, without `accumulate`, row sums or a schedule of flags.

    /// Rising from 0 to k. Those below k are multiples of slice_unit, and cut no block of scales.
    std::array<std::int64_t, slice_count + 1> slice_bounds{};
    bool slices_in_f32 = false;
    int k_slices = 1;
};

}  // namespace weft::detail

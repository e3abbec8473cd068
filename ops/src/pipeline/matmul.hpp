#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "gemm/prepared_gemm.hpp"
#include "pipeline/invariant/sliced_reduction.hpp"

namespace weft::detail {

/// Extends a problem whose a is one tile by the output y = a weight + bias.
void add_projection(GemmProblem& problem, const Operand& weight, const TensorView& bias, const TensorView& y);

/// y = this rank's own rows of the sum over all ranks and all l of a[l] b[l], plus addends.
/// If the policy is invariant, there is one l, and the ranks hold whole slices of k.
struct ReducedProduct {
    Grid<Operand> a{};  ///< A row of [all tokens, k_l].
    Grid<Operand> b{};  ///< A column of [k_l, n].
    TensorView y{};
    LinearEpilogue addends{};
    RowNorm norm{};
    OverlapRequest overlap = Overlap::automatic;
    GemmPolicy policy{};
    PartialSums partial_sums = PartialSums::same;
};

/// A prepared GEMM that feeds a reduction, which hides behind work queued between run() and finish().
class ReducingGemm {
public:
    ReducingGemm(const Tokens& tokens, const ReducedProduct& product, Stream& stream);

    void run(Stream& stream);
    void finish(Stream& stream) const;

private:
    void prepare_slices(const ReducedProduct& product, Stream& stream);

    // Either one GEMM on the schedule of a pipeline,
    Reduction reduction_;
    std::optional<PreparedGemm> gemm_;
    // or one for each piece of a sliced reduction, and in it for each slice.
    std::unique_ptr<SlicedReduction> sliced_;
    std::vector<PreparedGemm> slice_gemms_;
};

}  // namespace weft::detail

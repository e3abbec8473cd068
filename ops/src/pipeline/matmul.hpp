#pragma once

#include <vector>

#include "gemm/prepared_gemm.hpp"
#include "pipeline/pipelines.hpp"

namespace weft::detail {

/// Extends a problem whose a is one tile by the output y = a weight + bias.
void add_projection(GemmProblem& problem, const TensorView& weight, const TensorView& bias,
                    const TensorView& y);

/// y = this rank's own rows of the sum over all ranks and all l of a[l] b[l], plus addends.
struct ReducedProduct {
    std::vector<TensorView> a{};  ///< [all tokens, k_l]
    std::vector<TensorView> b{};  ///< [k_l, n]
    TensorView y{};
    LinearEpilogue addends{};
    RowNorm norm{};
    OverlapRequest overlap = Overlap::automatic;
    GemmPolicy policy{};
    TensorView a_scale{};  ///< As in GemmProblem.
    std::vector<TensorView> b_scales{};
};

/// A prepared GEMM that feeds a reduction, which hides behind work queued between run() and finish().
class ReducingGemm {
public:
    ReducingGemm(const Check& check, const Tokens& tokens, const ReducedProduct& product, Stream& stream);

    void run(Stream& stream) { gemm_.run(stream); }
    void finish(Stream& stream) const { reduction_.pipeline->finish(stream); }

private:
    Reduction reduction_;
    PreparedGemm gemm_;
};

}  // namespace weft::detail

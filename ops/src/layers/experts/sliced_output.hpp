#pragma once

// The second half of an invariant forward. A slice's term is a token's weighted sum over that slice's experts
// or hidden features, and over its hidden features of the shared expert.

#include "layers/experts/expert_bank.hpp"
#include "pipeline/invariant/sliced_reduction.hpp"

namespace weft::detail {

/// Refuses a valid layer whose ranks do not hold whole slices.
void check_sliced_experts(const Check& check, const Group& group, const MoeTensors& tensors);

class SlicedOutput {
public:
    /// Collective, as making a pipeline is.
    SlicedOutput(const Tokens& tokens, const ReduceJob& job, const OverlapRequest& request, ExpertSplit split,
                 Stream& stream);

    /// From the banks' activations to y.
    void run(const ExpertBanks& banks, const Routes& routes, Stream& stream);

private:
    /// The rows of those slots of some tokens whose experts lie in one of this rank's slices, and else -1.
    TensorView rows_of_slice(const Routes& routes, Range tokens, std::int64_t slice, const TensorView& room,
                             Stream& stream) const;

    SlicedReduction reduction_;
    ExpertSplit split_;
};

}  // namespace weft::detail

#pragma once

// Which strategy a call takes. All ranks reach the same answer.

#include <weft/pipeline.hpp>

#include "kernels/norm/normed_sum.hpp"
#include "pipeline/choice/decision.hpp"
#include "pipeline/tokens.hpp"

namespace weft::detail {

class TokenNeeds;

struct OverlapRequest {
    // NOLINTNEXTLINE(google-explicit-constructor): most callers have nothing to add.
    OverlapRequest(Overlap requested) : overlap(requested) {}

    Overlap overlap;
    /// Other work covers the communication, or no work follows its schedule.
    bool is_hidden = false;
    /// For tensors that run side by side, and so need the same steps: the sum of their row_bytes_of().
    RowBytes row_bytes{};
    /// Optional, and not where a PreparedGemm runs the schedule.
    const TokenNeeds* needs = nullptr;
};

inline OverlapRequest hidden_if(bool is_hidden, Overlap requested) {
    OverlapRequest request(requested);
    request.is_hidden = is_hidden;
    return request;
}

RowBytes row_bytes_for(std::int64_t features, DType dtype);
RowBytes row_bytes_of(const TensorView& tensor);

/// The group's, found at the first call without communication.
MachineFacts& machine_facts(const Group& group);

/// In the checking mode, compares the ranks' pipelines, whose messages and flags are no collective calls.
/// `matrix` has the features and the type of the rows that travel.
void agree_on_pipeline(const OverlapRequest& request, PipelineKind kind, const Tokens& tokens,
                       const TensorView& matrix, Stream& stream, const RowNorm& norm = {});

/// The first call that takes peer memory sets it up, which waits on the host for all ranks.
Strategy choose_strategy(const OverlapRequest& request, PipelineKind kind, const Tokens& tokens,
                         RowBytes row_bytes, Stream& stream);

}  // namespace weft::detail

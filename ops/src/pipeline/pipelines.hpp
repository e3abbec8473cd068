#pragma once

// The pipelines as layers use them: on validated matrices, and with a bias and a residual.

#include <memory>

#include <weft/pipeline.hpp>

#include "gemm/invariant/slices.hpp"
#include "kernels/norm/normed_sum.hpp"
#include "pipeline/small_vector.hpp"
#include "pipeline/strategy.hpp"
#include "pipeline/tokens.hpp"

namespace weft::detail {

/// A pipeline's buffer and steps. By itself it is the pipeline that has nothing to communicate.
class BasicPipeline : public Pipeline {
public:
    /// One step of all rows, in the caller's own tensor.
    explicit BasicPipeline(const TensorView& buffer) : buffer_(buffer), steps_{Range{0, buffer.size(0)}} {}
    /// One step of all rows, in `storage`; or if that is absent, in `borrowed`.
    explicit BasicPipeline(Tensor storage, const TensorView& borrowed = {})
        : BasicPipeline(storage ? static_cast<const TensorView&>(storage) : borrowed) {
        storage_ = std::move(storage);
    }

    const TensorView& buffer() const final { return buffer_; }
    std::span<const Range> steps() const final { return steps_; }

    void start(Stream& /*stream*/) override {}
    void acquire(std::size_t /*step*/, Stream& /*stream*/) override {}
    void release(std::size_t /*step*/, Stream& /*stream*/) override {}
    void finish(Stream& /*stream*/) override {}

protected:
    void adopt_buffer(Tensor storage) { buffer_ = storage_ = std::move(storage); }
    /// One step per rank instead: that of `first` places round the group, then each `stride` places further.
    void step_through_ranks(const Tokens& tokens, int first, int stride);

private:
    // Outlives the Pendings of derived classes, which make the stream wait before it is freed.
    Tensor storage_;
    TensorView buffer_;
    PerRank<Range> steps_;
};

/// A pipeline whose buffer gets all rows of x, of which this rank holds its own.
std::unique_ptr<Pipeline> gather_pipeline(const Tokens& tokens, const TensorView& x,
                                          const OverlapRequest& request, Stream& stream);

/// The type of the ranks' partial sums of a result of type `dtype`.
constexpr DType partial_sum_type(PartialSums partial_sums, DType dtype) {
    return partial_sums == PartialSums::f32 ? DType::f32 : dtype;
}

struct Reduction {
    std::unique_ptr<Pipeline> pipeline{};
    LinearEpilogue epilogue{};  ///< What this rank's producer must add to its partial sum.
};

/// y = this rank's own rows of the sum of all ranks' partial sums, plus the bias and the residual of
/// `addends`, each counted once. The residual is shaped like y, and may be the same view.
struct ReduceJob {
    /// With a norm, y may be f32 instead.
    DType working_type() const { return (norm ? norm.normed : y).dtype(); }
    DType partial_type() const { return partial_sum_type(partial_sums, working_type()); }
    /// Whether the partial sums or y are wider than the working type. A last pass then writes y.
    bool widens() const { return partial_type() != working_type() || y.dtype() != working_type(); }
    /// The columns of a partial sum.
    std::int64_t partial_width(int ranks) const {
        return y.size(1) * (in_slices ? slices_of_rank(ranks, 0).size() : 1);
    }

    TensorView y{};
    LinearEpilogue addends{};
    RowNorm norm{};  ///< Of y, and optional. Its output may be the same view as y or the partial sum.
    /// This rank's partial sum, if it has a place already. It is only read, but may be the same view as y.
    TensorView partial{};
    /// A PreparedGemm will write the partial sum, and may store it straight into the other ranks' memory. The
    /// buffer then gets memory only if that GEMM asks for it.
    bool has_gemm_producer = false;
    PartialSums partial_sums = PartialSums::same;
    /// A partial sum holds a term for each of its rank's slices, side by side, and may end in unused columns.
    /// Every strategy then adds the terms of all slices in order. On fewer ranks than slices, only
    /// SlicedReduction sets it.
    bool in_slices = false;
};

/// A pipeline whose buffer is this rank's partial sum. A given one is contiguous, and of partial_type().
Reduction reduce_pipeline(const Tokens& tokens, const ReduceJob& job, const OverlapRequest& request,
                          Stream& stream);

/// The two halves of that, for a caller that needs the strategy first. Not for one rank, unless in slices.
Strategy choose_reduction(const Tokens& tokens, const ReduceJob& job, const OverlapRequest& request,
                          Stream& stream);
Reduction reduce_by(const Strategy& strategy, const Tokens& tokens, const ReduceJob& job,
                    const OverlapRequest& request, Stream& stream);

/// Sends a partial sum that is given and complete, in a group of several ranks. The reduction runs beside
/// the work that is queued before the result's finish().
std::unique_ptr<Pipeline> start_reduction(const Tokens& tokens, const ReduceJob& job, Overlap overlap,
                                          Stream& stream);

/// Runs a job whose partial sum is given and complete. Any strides will do, and so will y's type.
void reduce_partial(const Tokens& tokens, ReduceJob job, Overlap overlap, Stream& stream);

}  // namespace weft::detail

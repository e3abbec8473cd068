#pragma once

// The pipelines as layers use them: on validated matrices, and with a bias and a residual.

#include <memory>
#include <vector>

#include <weft/pipeline.hpp>

#include "pipeline/strategy.hpp"
#include "pipeline/tokens.hpp"

namespace weft::detail {

/// A pipeline's buffer and steps. By itself it is the pipeline that has nothing to communicate.
class BasicPipeline : public Pipeline {
public:
    /// One step of all rows, in the caller's own tensor.
    explicit BasicPipeline(const TensorView& buffer) : buffer_(buffer), steps_{{0, buffer.size(0)}} {}
    /// One step of all rows, in `storage`.
    explicit BasicPipeline(Tensor storage) : BasicPipeline(static_cast<const TensorView&>(storage)) {
        storage_ = std::move(storage);
    }

    const TensorView& buffer() const final { return buffer_; }
    std::span<const Range> steps() const final { return steps_; }

    void start(Stream& /*stream*/) override {}
    void acquire(std::size_t /*step*/, Stream& /*stream*/) override {}
    void release(std::size_t /*step*/, Stream& /*stream*/) override {}
    void finish(Stream& /*stream*/) override {}

protected:
    /// One step per rank instead: that of `first` places round the group, then each `stride` places further.
    void step_through_ranks(const Tokens& tokens, int first, int stride);

private:
    // Outlives the Pendings of derived classes, which make the stream wait before it is freed.
    Tensor storage_;
    TensorView buffer_;
    std::vector<Range> steps_;
};

/// A pipeline whose buffer gets all rows of x, of which this rank holds its own.
std::unique_ptr<Pipeline> gather_pipeline(const Tokens& tokens, const TensorView& x,
                                          const OverlapRequest& request, Stream& stream);

struct Reduction {
    std::unique_ptr<Pipeline> pipeline{};
    LinearEpilogue epilogue{};  ///< What this rank's producer must add to its term.
};

/// A pipeline that leaves in y this rank's own rows of the sum of all ranks' buffers, plus the bias and the
/// residual of `addends`, each counted once. The residual is shaped like y, and may be the same view.
Reduction reduce_pipeline(const Tokens& tokens, const TensorView& y, const LinearEpilogue& addends,
                          const OverlapRequest& request, Stream& stream);

}  // namespace weft::detail

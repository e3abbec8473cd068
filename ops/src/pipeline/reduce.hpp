#pragma once

// What the reductions of all strategies share.

#include <span>
#include <utility>

#include "pipeline/pipelines.hpp"

namespace weft::detail {

/// As sum_with_addends, but the partial sums may be f32 whatever y is.
void sum_partials(std::span<const TensorView> partials, const LinearEpilogue& addends, const TensorView& y,
                  const RowNorm& norm, Stream& stream);

/// Sends each step's rows off as it is released. Steps out of order would mix up the ranks' rows.
class Reduce : public BasicPipeline {
public:
    /// The buffer is the job's partial sum, if it has one.
    Reduce(const Tokens& tokens, const ReduceJob& job, Stream& stream)
        : Reduce(tokens, job, stream, job.partial) {}
    /// The buffer is `borrowed`, if that is present.
    Reduce(const Tokens& tokens, const ReduceJob& job, Stream& stream, const TensorView& borrowed)
        : BasicPipeline(borrowed ? Tensor()
                                 : Tensor({tokens.total(), job.partial_width(tokens.group().size())},
                                          job.partial_type(), stream),
                        borrowed),
          tokens_(tokens),
          job_(job) {}

    void release(std::size_t step, Stream& stream) final {
        check().that(step == released_ && step < steps().size(),
                     "step {} was released after {} of the {} steps", step, released_, steps().size());
        ++released_;
        const CallScope scope = tokens_.advise();
        send(step, stream);
    }

    void finish(Stream& stream) final {
        check().that(released_ == steps().size(), "finish() came after only {} of the {} steps", released_,
                     steps().size());
        if (!std::exchange(finished_, true)) {
            collect(stream);
        }
    }

protected:
    /// For a consumer that works through all steps in one go.
    void release_all() {
        check().that(released_ == 0, "the schedule was run again after {} of its steps", released_);
        released_ = steps().size();
    }

    const Tokens& tokens() const { return tokens_; }
    bool is_scattered() const { return tokens_.spread() == Spread::scattered; }
    const ReduceJob& job() const { return job_; }

    /// sum_partials() of one partial sum from each rank, or of the terms in them.
    void sum_ranks(std::span<const TensorView> partials, const LinearEpilogue& addends, const TensorView& y,
                   const RowNorm& norm, Stream& stream) const;
    /// Sums the ranks' partial sums of this rank's block. Scattered, that is the whole job, norm and all.
    void sum_block(std::span<const TensorView> partials, const TensorView& sums, Stream& stream) const;

private:
    virtual void send(std::size_t step, Stream& stream) = 0;
    virtual void collect(Stream& stream) = 0;

    Check check() const { return {"reduce pipeline", tokens_.group().device()}; }

    Tokens tokens_;
    ReduceJob job_;
    std::size_t released_ = 0;
    bool finished_ = false;
};

/// For a job in slices, in place of a collective that adds in an order of its own. It has one step.
std::unique_ptr<Pipeline> ordered_reduce(const Tokens& tokens, const ReduceJob& job, Stream& stream);

}  // namespace weft::detail

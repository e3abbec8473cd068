#pragma once

// What the reductions of all strategies share.

#include <utility>
#include <vector>

#include "pipeline/pipelines.hpp"

namespace weft::detail {

/// A buffer for this rank's term of all rows.
Tensor make_terms(const Tokens& tokens, const TensorView& y, Stream& stream);

/// y = the terms in order, then the bias, then the residual.
void sum_with_addends(std::vector<TensorView> terms, const LinearEpilogue& addends, const TensorView& y,
                      Stream& stream);

/// Sends each step's rows off as it is released. Steps out of order would mix up the ranks' rows.
class Reduce : public BasicPipeline {
public:
    /// The buffer is a TensorView to borrow or a Tensor to own.
    template <class Storage>
    Reduce(Tokens tokens, Storage buffer) : BasicPipeline(std::move(buffer)), tokens_(std::move(tokens)) {}

    void release(std::size_t step, Stream& stream) final {
        check().that(step == released_ && step < steps().size(),
                     "step {} was released after {} of the {} steps", step, released_, steps().size());
        ++released_;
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

private:
    virtual void send(std::size_t step, Stream& stream) = 0;
    virtual void collect(Stream& stream) = 0;

    Check check() const { return {"reduce pipeline", tokens_.group().device()}; }

    Tokens tokens_;
    std::size_t released_ = 0;
    bool finished_ = false;
};

}  // namespace weft::detail

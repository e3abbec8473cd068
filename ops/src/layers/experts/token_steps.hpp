#pragma once

// How the experts' work follows the steps of a gather or a reduction.

#include <optional>

#include <weft/routing_rule.hpp>

#include "pipeline/pipelines.hpp"
#include "pipeline/token_needs.hpp"

namespace weft::detail {

/// Each step reads the experts' weights again. So unless a strategy is asked for, the work follows the steps
/// only where one rank's tokens give an average expert enough rows. The bits are the same either way.
class TokenSteps {
public:
    /// Borrows the needs, which are optional.
    TokenSteps(const Tokens& tokens, const RoutingRule& rule, const std::optional<TokenNeeds>& needs,
               Overlap overlap)
        : all_{0, tokens.total()},
          overlap_(overlap),
          follows_(overlap != Overlap::automatic ||
                   tokens.total() * rule.top_k / rule.experts >= least_rows * tokens.group().size()),
          needs_(needs ? &*needs : nullptr) {}

    /// The same where other work hides the communication.
    TokenSteps hidden_if(bool is_hidden) const {
        TokenSteps steps = *this;
        steps.follows_ = follows_ && !is_hidden;
        return steps;
    }

    /// What to make the pipeline with.
    OverlapRequest request() const {
        OverlapRequest request = detail::hidden_if(!follows_, overlap_);
        request.needs = needs_;
        return request;
    }

    /// Calls work(tokens) as they arrive, and finishes the gather.
    template <class Work>
    void consume(Pipeline& gather, Stream& stream, const Work& work) const {
        if (follows_) {
            run(gather, stream, work);
        }
        gather.finish(stream);
        if (!follows_) {
            work(all_);
        }
    }

    /// Calls work(tokens) to fill their rows of the buffer, and sends them off. The caller finishes the
    /// reduction.
    template <class Work>
    void produce(Pipeline& reduction, Stream& stream, const Work& work) const {
        if (follows_) {
            run(reduction, stream, work);
        } else {
            work(all_);
            run(reduction, stream, [](Range /*tokens*/) {});
        }
    }

private:
    static constexpr std::int64_t least_rows = 128;  // The height of a tile.

    template <class Work>
    static void run(Pipeline& pipeline, Stream& stream, const Work& work) {
        pipeline.start(stream);
        for (std::size_t step = 0; step < pipeline.steps().size(); ++step) {
            pipeline.acquire(step, stream);
            if (const Range tokens = pipeline.steps()[step]; !tokens.empty()) {
                work(tokens);
            }
            pipeline.release(step, stream);
        }
    }

    Range all_;
    Overlap overlap_;
    bool follows_;
    const TokenNeeds* needs_;
};

}  // namespace weft::detail

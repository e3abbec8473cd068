#pragma once

// One token's scores. A warp works on them together.

#include <cmath>

#include <weft/routing_rule.hpp>

#include "kernels/routing/ranking.hpp"

namespace weft::detail {

WEFT_HOST_DEVICE float logistic(float logit) {
    return 1.0F / add_rounded(1.0F, expf(-logit));
}

class Scores {
public:
    WEFT_HOST_DEVICE Scores(const RoutingRule& rule, const float* logits)
        : logits_(logits), is_softmax_(rule.scoring == Scoring::softmax) {
        const auto experts = static_cast<int>(rule.experts);
        // Only a softmax needs the largest, but this also fetches all logits into the cache at once.
        with_keys(
            experts, [&](int expert) { return logits[expert]; },
            [&](const auto& keys) { largest_ = Ranked::before_all().next(keys).key(); });
        total_ = Warp::sum(experts, [&](int expert) { return term(expert); });
    }

    WEFT_HOST_DEVICE float operator[](int expert) const {
        const float value = term(expert);
        return is_softmax_ ? value / total_ : value;
    }
    WEFT_HOST_DEVICE float logit(int expert) const { return logits_[expert]; }
    /// What the scores are divided by to give probabilities.
    WEFT_HOST_DEVICE float sum() const { return is_softmax_ ? 1.0F : total_ + tiny; }

    /// What the chosen scores are divided by. A lane reads only the slots that it owns.
    WEFT_HOST_DEVICE float divisor(const RoutingRule& rule, const std::int32_t* ids) const {
        const auto chosen = [&](int slot) { return ids[slot] < 0 ? 0.0F : (*this)[ids[slot]]; };
        return rule.normalize ? Warp::sum(static_cast<int>(rule.top_k), chosen) + tiny : 1.0F;
    }

private:
    static constexpr float tiny = 1e-20F;

    WEFT_HOST_DEVICE float term(int expert) const {
        return is_softmax_ ? expf(logits_[expert] - largest_) : logistic(logits_[expert]);
    }

    const float* logits_;
    bool is_softmax_;
    float largest_ = 0;
    float total_ = 0;
};

}  // namespace weft::detail

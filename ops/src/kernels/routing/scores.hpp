#pragma once

// One token's scores, and their order. A warp works on them together.

#include <cmath>

#include <weft/routing_rule.hpp>

#include "kernels/routing/warp.hpp"

namespace weft::detail {

WEFT_HOST_DEVICE float logistic(float logit) {
    return 1.0F / add_rounded(1.0F, expf(-logit));
}

/// A place in a strict order: larger keys first, then lower indices. NaN counts as minus infinity, so any
/// keys give distinct indices. An earlier place has larger bits.
class Ranked {
public:
    static WEFT_HOST_DEVICE Ranked of(float key, int index) {
        const auto bits = bits_as<std::uint32_t>(add_rounded(fmaxf(key, -INFINITY), 0.0F));  // -0 becomes 0.
        return {(bits & sign) == 0 ? bits | sign : ~bits, ~static_cast<std::uint32_t>(index)};
    }
    static WEFT_HOST_DEVICE Ranked before_all() { return {~0U, ~0U}; }
    static WEFT_HOST_DEVICE Ranked after_all() { return {0, 0}; }

    WEFT_HOST_DEVICE float key() const {
        return bits_as<float>((high() & sign) == 0 ? ~high() : high() ^ sign);
    }
    WEFT_HOST_DEVICE int index() const { return static_cast<int>(~low()); }

    /// The first that follows this one, among `best` and this lane's share of `count` indices from `begin`.
    template <class Key>
    WEFT_HOST_DEVICE Ranked next_in_lane(int begin, int count, const Key& key_of, Ranked best) const {
        Warp::for_each(count, [&](int offset) {
            const Ranked ranked = of(key_of(begin + offset), begin + offset);
            best = ranked.bits_ < bits_ && ranked.bits_ > best.bits_ ? ranked : best;
        });
        return best;
    }

    /// The first among those of all lanes.
    WEFT_HOST_DEVICE Ranked first_in_warp() const {
        const std::uint32_t largest = Warp::largest(high());
        return {largest, Warp::largest(high() == largest ? low() : 0)};
    }

    /// The first that follows this one, among `count` indices from `begin`.
    template <class Key>
    WEFT_HOST_DEVICE Ranked next(int begin, int count, const Key& key_of) const {
        return next_in_lane(begin, count, key_of, after_all()).first_in_warp();
    }

private:
    static constexpr std::uint32_t sign = 0x80000000U;

    WEFT_HOST_DEVICE Ranked(std::uint32_t high, std::uint32_t low) : bits_(std::uint64_t{high} << 32 | low) {}

    WEFT_HOST_DEVICE std::uint32_t high() const { return static_cast<std::uint32_t>(bits_ >> 32); }
    WEFT_HOST_DEVICE std::uint32_t low() const { return static_cast<std::uint32_t>(bits_); }

    std::uint64_t bits_;
};

class Scores {
public:
    WEFT_HOST_DEVICE Scores(const RoutingRule& rule, const float* logits)
        : logits_(logits), is_softmax_(rule.scoring == Scoring::softmax) {
        const auto experts = static_cast<int>(rule.experts);
        if (is_softmax_) {
            largest_ =
                Ranked::before_all().next(0, experts, [&](int expert) { return logits[expert]; }).key();
        }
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

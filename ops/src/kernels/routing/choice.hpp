#pragma once

// From logits to experts and weights, and back. An item is a token, and has a warp.

#include "kernels/routing/scores.hpp"
#include "matrix_ref.hpp"

namespace weft::detail {

constexpr std::int64_t most_expert_groups = 64;

/// i32 [tokens, top_k] with dense rows. An expert or a sorted row for each slot, or -1 for none.
struct Slots {
    Slots() = default;
    explicit Slots(const TensorView& view)
        : data(static_cast<std::int32_t*>(view.data())), stride(view.stride(0)) {}

    WEFT_HOST_DEVICE std::int32_t* operator[](std::int64_t token) const { return data + token * stride; }

    std::int32_t* data = nullptr;
    std::int64_t stride = 0;
};

/// Fills each token's ids and weights, from the caller's where it gave them and otherwise from the logits.
struct ChooseExperts {
    static constexpr int lanes = Warp::size;

    WEFT_HOST_DEVICE std::int64_t count() const { return tokens; }

    /// Only the lane that owns a slot touches it.
    WEFT_HOST_DEVICE void operator()(std::int64_t token) const {
        const auto top_k = static_cast<int>(rule.top_k);
        std::int32_t* own = ids[token];
        float* own_weights = weights.address<float>(token, 0);
        if (shared_logits && Warp::owns(0)) {
            own_weights[top_k] = logistic(*shared_logits.address<float>(token, 0));
        }
        Warp::for_each(given_ids ? top_k : 0, [&](int slot) {
            const std::int64_t id = given_ids.dtype == DType::i64
                                        ? *given_ids.address<std::int64_t>(token, slot)
                                        : *given_ids.address<std::int32_t>(token, slot);
            const bool is_expert = id >= 0 && id < rule.experts;
            own[slot] = is_expert ? static_cast<std::int32_t>(id) : -1;
            if (given_weights) {
                own_weights[slot] = is_expert ? given_weights.get(token, slot) : 0.0F;
            }
        });
        if (given_weights) {
            return;
        }

        const Scores scores(rule, logits.address<float>(token, 0));
        if (!given_ids) {
            choose(scores, own);
        }
        const float divisor = scores.divisor(rule, own);
        Warp::for_each(top_k, [&](int slot) {
            own_weights[slot] = own[slot] < 0 ? 0.0F : scores[own[slot]] / divisor * rule.scale;
        });
        Warp::for_each(probabilities ? static_cast<int>(rule.experts) : 0, [&](int expert) {
            *probabilities.address<float>(token, expert) = scores[expert] / scores.sum();
        });
    }

    WEFT_HOST_DEVICE void choose(const Scores& scores, std::int32_t* own) const {
        const auto experts = static_cast<int>(rule.experts);
        if (!choice_bias && rule.groups == 1) {
            // Logits are in the order of their scores, and do not underflow into ties.
            with_keys(
                experts, [&](int expert) { return scores.logit(expert); },
                [&](const auto& keys) { take_best(keys, own, [](int /*expert*/) { return true; }); });
            return;
        }
        const auto key_of = [&](int expert) {
            return add_rounded(scores[expert], choice_bias ? choice_bias.get(0, expert) : 0.0F);
        };
        with_keys(experts, key_of, [&](const auto& keys) {
            const int size = experts / static_cast<int>(rule.groups);
            const std::uint64_t kept =
                rule.top_groups < rule.groups ? best_groups(keys, size) : ~std::uint64_t{0};
            take_best(keys, own,
                      [&](int expert) { return ((kept >> expert / size % most_expert_groups) & 1U) != 0; });
        });
    }

    template <class Keys, class Wanted>
    WEFT_HOST_DEVICE void take_best(const Keys& keys, std::int32_t* own, const Wanted& is_wanted) const {
        Ranked last = Ranked::before_all();
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
        for (int slot = 0; slot < static_cast<int>(rule.top_k); ++slot) {
            last = last.next(keys, is_wanted);
            if (Warp::owns(slot)) {
                own[slot] = last.index();
            }
        }
    }

    /// A bit for each group of `size` experts that is kept.
    template <class Keys>
    WEFT_HOST_DEVICE std::uint64_t best_groups(const Keys& keys, int size) const {
        Warp::Held<most_expert_groups / Warp::size> ratings([](int /*group*/) { return Ranked::no_key; });
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
        for (int group = 0; group < static_cast<int>(rule.groups); ++group) {
            const auto is_member = [&](int expert) {
                return expert >= group * size && expert < (group + 1) * size;
            };
            const Ranked best = Ranked::before_all().next(keys, is_member);
            ratings.set(group, Ranked::bits_of(best.key() + best.next(keys, is_member).key()));
        }
        std::uint64_t kept = 0;
        Ranked last = Ranked::before_all();
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
        for (int place = 0; place < static_cast<int>(rule.top_groups); ++place) {
            last = last.next(ratings);
            kept |= std::uint64_t{1} << last.index();
        }
        return kept;
    }

    RoutingRule rule{};
    std::int64_t tokens = 0;
    MatrixRef logits{};  ///< f32 [tokens, experts] with dense rows. Absent if the weights are given.
    MatrixRef choice_bias{};
    MatrixRef shared_logits{};  ///< f32 [tokens, 1]. Their weights go after those of the slots.
    MatrixRef given_ids{};
    MatrixRef given_weights{};
    Slots ids{};
    MatrixRef weights{};        ///< Output, f32 with dense rows.
    MatrixRef probabilities{};  ///< Output, f32 [tokens, experts], and optional.
};

/// The one item writes the loss.
struct AuxiliaryLoss {
    static constexpr int lanes = Warp::size;

    WEFT_HOST_DEVICE std::int64_t count() const { return 1; }

    WEFT_HOST_DEVICE void operator()(std::int64_t /*item*/) const {
        const float sum = Warp::sum(static_cast<int>(experts), [&](int expert) {
            return static_cast<float>(loads[expert]) * probability_sums[expert];
        });
        if (Warp::owns(0)) {
            *loss = factor * sum;
        }
    }

    std::int64_t experts = 0;
    float factor = 0;  ///< experts / tokens^2
    const std::int32_t* loads = nullptr;
    const float* probability_sums = nullptr;
    float* loss = nullptr;
};

/// The gradients of the logits, from those of the weights and of the auxiliary loss.
struct LogitGradients {
    static constexpr int lanes = Warp::size;

    WEFT_HOST_DEVICE std::int64_t count() const { return tokens; }

    WEFT_HOST_DEVICE void operator()(std::int64_t token) const {
        const auto experts = static_cast<int>(rule.experts);
        const auto top_k = static_cast<int>(rule.top_k);
        const float* of_weights = weight_gradients.address<float>(token, 0);
        if (shared_gradients && Warp::owns(0)) {
            const float weight = *weights.address<float>(token, top_k);
            shared_gradients.set(token, 0, of_weights[top_k] * weight * (1 - weight));
        }
        if (!gradients) {
            return;
        }
        const std::int32_t* own = ids[token];
        const Scores scores(rule, logits.address<float>(token, 0));
        const float divisor = scores.divisor(rule, own);
        const float per_load = coefficient == nullptr ? 0.0F : *coefficient * loss_factor;

        // A division by a sum takes the weighted mean off each gradient.
        const float chosen_mean = Warp::sum(rule.normalize ? top_k : 0, [&](int slot) {
            return own[slot] < 0 ? 0.0F : of_weights[slot] * (scores[own[slot]] / divisor);
        });
        const float mean_load = Warp::sum(coefficient == nullptr ? 0 : experts, [&](int expert) {
            return static_cast<float>(loads[expert]) * (scores[expert] / scores.sum());
        });
        const auto of_slot = [&](int slot) {
            return rule.scale * (of_weights[slot] - chosen_mean) / divisor;
        };

        // Under a softmax, only weights that are not normalised depend on the logits of other experts.
        const bool is_softmax = rule.scoring == Scoring::softmax;
        const float mean = Warp::sum(is_softmax && !rule.normalize ? top_k : 0, [&](int slot) {
            return own[slot] < 0 ? 0.0F : scores[own[slot]] * of_slot(slot);
        });
        Warp::for_each(experts, [&](int expert) {
            float of_score = per_load * (static_cast<float>(loads[expert]) - mean_load) / scores.sum();
            for (int slot = 0; slot < top_k; ++slot) {
                if (own[slot] == expert) {
                    of_score += of_slot(slot);
                }
            }
            const float score = scores[expert];
            gradients.set(token, expert, score * (is_softmax ? of_score - mean : (1 - score) * of_score));
        });
    }

    RoutingRule rule{};
    std::int64_t tokens = 0;
    MatrixRef logits{};  ///< As in ChooseExperts, like the next two.
    Slots ids{};
    MatrixRef weights{};
    MatrixRef weight_gradients{};  ///< Laid out like the weights.
    const std::int32_t* loads = nullptr;
    const float* coefficient = nullptr;  ///< Of the auxiliary loss, and optional.
    float loss_factor = 0;               ///< As in AuxiliaryLoss.
    MatrixRef gradients{};               ///< Output [tokens, experts], and optional.
    MatrixRef shared_gradients{};        ///< Output [tokens, 1], and optional.
};

}  // namespace weft::detail

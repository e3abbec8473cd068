#pragma once

// A token's distribution: its settings, its probabilities as integers, and its random scores.

#include <bit>
#include <cmath>
#include <cstdint>

#include "fill_values.hpp"
#include "kernels/sampling/tiles.hpp"

namespace weft::detail {

/// A setting that is one number for all tokens, or a strided vector on the device.
template <class T>
struct PerToken {
    WEFT_HOST_DEVICE T operator[](std::int64_t token) const {
        return values != nullptr ? values[token * stride] : otherwise;
    }

    T otherwise{};
    const T* values = nullptr;
    std::int64_t stride = 0;
};

WEFT_HOST_DEVICE bool is_temperature(float value) {
    return value >= 0 && value < infinite_logit;
}

/// A token's softmax in fixed point, whose sums are exact and so do not depend on their order.
struct FixedSoftmax {
    WEFT_HOST_DEVICE bool is_defined() const { return std::isfinite(largest) && is_temperature(temperature); }

    /// In proportion to the probability. Only if is_defined().
    WEFT_HOST_DEVICE std::int64_t mass(float logit) const {
        return llrintf(expf((logit - largest) / temperature) * largest_mass);
    }

    /// `total` is the mass of the whole vocabulary.
    WEFT_HOST_DEVICE float log_probability(float logit, std::int64_t total) const {
        if (!is_defined()) {
            return not_a_number;
        }
        return static_cast<float>((double{logit} - largest) / temperature - log_sum(total));
    }

    WEFT_HOST_DEVICE float log_sum_exp(std::int64_t total) const {
        if (!is_defined()) {
            return is_temperature(temperature) ? largest : not_a_number;
        }
        return static_cast<float>(double{largest} / temperature + log_sum(total));
    }

    WEFT_HOST_DEVICE double log_sum(std::int64_t total) const {
        return std::log(static_cast<double>(total) / largest_mass);
    }

    float largest;       ///< Of the logits on all ranks.
    float temperature;   ///< Not 0.
    float largest_mass;  ///< That of the largest logit.
};

/// A key with its random score. The id of the best score among any set of ids is a sample of that set.
struct ScoredKey {
    double score;
    std::int64_t key;
};

/// The Gumbel-max trick: a score is logit / temperature plus noise that depends only on the seed and the id.
class GumbelScores {
public:
    /// SplitMix64's step, which also leads from a seed to its successor.
    static constexpr std::uint64_t step = 0x9e3779b97f4a7c15ULL;

    WEFT_HOST_DEVICE GumbelScores(float temperature, std::uint64_t seed)
        : inverse_temperature_(temperature > 0 ? 1.0 / temperature : 0),
          stream_(FillValues::scramble(seed)) {}

    /// All are equal at a temperature of 0, which leaves the order to the keys. A score has 64 bits, so that
    /// large logits do not round the noise away.
    WEFT_HOST_DEVICE double operator()(std::int64_t key) const {
        const float logit = logit_of_key(key);
        if (inverse_temperature_ == 0 || logit == -infinite_logit) {
            return 0;
        }
        if (!std::isfinite(logit)) {
            return infinite_logit;
        }
        const auto counter = static_cast<std::uint64_t>(id_of_key(key)) + 1;
        const std::uint64_t bits = FillValues::scramble(stream_ + counter * step);
        // The large noise that a rare id needs comes from near 0, where floats are dense.
        const float unit = fminf(static_cast<float>(bits | 1U) * 0x1p-64F, 1 - 0x1p-24F);
        return std::fma(double{logit}, inverse_temperature_, double{-logf(-log1pf(-unit))});
    }

private:
    double inverse_temperature_;
    std::uint64_t stream_;
};

/// The settings of all tokens of a call.
struct Distributions {
    /// With no cuts.
    static Distributions over(std::int64_t vocabulary_size, const PerToken<float>& temperature) {
        const auto size_bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(vocabulary_size)));
        return {.vocabulary_size = vocabulary_size,
                .largest_mass = std::ldexp(1.0F, 62 - size_bits),
                .temperature = temperature};
    }

    WEFT_HOST_DEVICE FixedSoftmax softmax(std::int64_t token, std::int64_t largest_key) const {
        const float value = temperature[token];
        return {logit_of_key(largest_key), value == 0 ? 1 : value, largest_mass};
    }

    WEFT_HOST_DEVICE bool has_top_k(std::int64_t token) const {
        return top_k[token] > 0 && top_k[token] < vocabulary_size;
    }
    WEFT_HOST_DEVICE bool has_top_p(std::int64_t token) const { return top_p[token] < 1; }
    WEFT_HOST_DEVICE bool has_both_cuts(std::int64_t token) const {
        return has_top_k(token) && has_top_p(token);
    }

    std::int64_t vocabulary_size;  ///< Without padding.
    float largest_mass;            ///< A power of two, of which vocabulary_size add up to less than 2^63.
    PerToken<float> temperature;
    PerToken<std::int32_t> top_k{0};
    PerToken<float> top_p{1};
};

}  // namespace weft::detail

#pragma once

// The arithmetic on logits that the CPU's loops and the GPU's kernels share.

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/vocabulary/ids.hpp"

namespace weft::detail {

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// Some of one token's logits. Their exponentials add up to exp(largest) * exponentials.
template <class Real>
struct LogitSums {
    /// Adds the first `count` of the logits. Where `count` is a constant, nvcc fuses the rescaling into the
    /// first addition. `RoundsRescaled` forbids that, for the bits that a variable `count` gives.
    template <bool RoundsRescaled = false, std::size_t Size>
    WEFT_HOST_DEVICE void add(const std::array<float, Size>& logits, int count) {
        float new_largest = largest;
        for (int i = 0; i < static_cast<int>(Size); ++i) {
            new_largest = i < count ? std::fmax(new_largest, logits[i]) : new_largest;
        }
        const float scale = std::exp(largest - new_largest);
#ifdef __CUDA_ARCH__
        exponentials = RoundsRescaled ? __fmul_rn(exponentials, scale) : exponentials * scale;
#else
        exponentials *= scale;
#endif
        largest = new_largest;
        for (int i = 0; i < static_cast<int>(Size); ++i) {
            if (i < count) {
                exponentials += std::exp(logits[i] - largest);
                total += logits[i];
            }
        }
    }

    WEFT_HOST_DEVICE void merge(const LogitSums& other) {
        const float new_largest = std::fmax(largest, other.largest);
        exponentials = exponentials * std::exp(largest - new_largest) +
                       other.exponentials * std::exp(other.largest - new_largest);
        largest = new_largest;
        total += other.total;
    }

    /// Finite, so that subtracting it from minus infinity is not NaN.
    float largest = std::numeric_limits<float>::lowest();
    Real exponentials = 0;
    Real total = 0;
};

/// All that a rank tells the others of one token.
struct LogitSummary {
    LogitSums<float> sums;
    float target_logit;  ///< 0 if another rank has it.
};

/// softmax(logit) = exp(logit - largest) / exponentials. Two numbers, since one logarithm as large as the
/// logits would round away what matters.
struct Softmax {
    float largest;
    float exponentials;
};

/// The gradient of one token's loss, as a function of its logits on this rank.
struct LogitGradient {
    WEFT_HOST_DEVICE float operator()(float logit, std::int64_t column) const {
        return is_ignored ? 0 : with_share(logit, column == target_column ? target_share : other_share);
    }

    WEFT_HOST_DEVICE float with_share(float logit, float wanted) const {
        return d_loss * (std::exp(logit - largest) * inverse_sum - wanted);
    }

    float d_loss;
    float largest;
    float inverse_sum;
    float target_share;
    float other_share;
    std::int64_t target_column;
    bool is_ignored;
};

/// The tokens of one cross-entropy.
struct LossRows {
    WEFT_HOST_DEVICE LogitSummary& summary(int of_rank, std::int64_t token) const {
        return summaries[of_rank * tokens + token];
    }

    /// Joins the ranks' summaries in rank order. Stores the Softmax, and returns the loss.
    WEFT_HOST_DEVICE float finish(std::int64_t token) const {
        LogitSums<float> sums;
        float target_logit = 0;
        for (int each = 0; each < ranks; ++each) {
            sums.merge(summary(each, token).sums);
            target_logit += summary(each, token).target_logit;
        }
        softmaxes[token] = {sums.largest, sums.exponentials};
        targets.report_if_bad(token);
        if (targets.is_ignored(token)) {
            return 0;
        }
        // A term of no weight is left out, as it may be infinite.
        float loss = std::log(sums.exponentials);
        if (smoothing < 1) {
            loss += (1 - smoothing) * (sums.largest - target_logit);
        }
        if (smoothing > 0) {
            loss += smoothing * (sums.largest - sums.total / static_cast<float>(targets.vocabulary_size));
        }
        return targets.is_bad(token) ? not_a_number : loss;
    }

    WEFT_HOST_DEVICE LogitGradient gradient(std::int64_t token, float d_loss) const {
        return gradient(token, d_loss, softmaxes[token]);
    }

    WEFT_HOST_DEVICE LogitGradient gradient(std::int64_t token, float d_loss, Softmax softmax) const {
        const float other_share = smoothing / static_cast<float>(targets.vocabulary_size);
        return {.d_loss = targets.is_bad(token) ? not_a_number : d_loss,
                .largest = softmax.largest,
                .inverse_sum = 1 / softmax.exponentials,
                .target_share = 1 - smoothing + other_share,
                .other_share = other_share,
                .target_column = targets.place_of(token),
                .is_ignored = targets.is_ignored(token)};
    }

    TokenIds targets;
    float smoothing;
    std::int64_t tokens;
    int rank;
    int ranks;
    Softmax* softmaxes;       ///< [tokens]
    LogitSummary* summaries;  ///< [ranks, tokens]. Only forward has them.
};

constexpr std::int64_t largest_id = std::numeric_limits<std::int32_t>::max();
constexpr std::int64_t lowest_key = std::numeric_limits<std::int64_t>::min();

/// Orders logits by value and then by falling id, so that an argmax over the ranks is one integer maximum.
WEFT_HOST_DEVICE std::int64_t ranking_key(float logit, std::int64_t id) {
    constexpr std::int32_t magnitude_bits = std::numeric_limits<std::int32_t>::max();
    const auto bits = bits_as<std::int32_t>(logit);
    const std::int32_t magnitude = bits & magnitude_bits;
    const std::int64_t order = std::isnan(logit) ? magnitude_bits : bits < 0 ? -magnitude : magnitude;
    return order * (largest_id + 1) + (largest_id - id);
}

WEFT_HOST_DEVICE std::int32_t id_of_key(std::int64_t key) {
    return static_cast<std::int32_t>(largest_id - (key & largest_id));
}

}  // namespace weft::detail

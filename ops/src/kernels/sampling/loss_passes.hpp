#pragma once

// Cross-entropy from the integer sums of a softmax, so that it does not depend on the split of the ids.

#include <cmath>
#include <cstdint>

#include "kernels/sampling/softmax_passes.hpp"

namespace weft::detail {

/// How far each token's logits lie below its largest, for label smoothing. They are summed in fixed point, in
/// which the farthest counts as much as the largest mass.
struct Distances {
    /// The farthest.
    WEFT_HOST_DEVICE double spread(std::int64_t token, const FixedSoftmax& softmax) const {
        return double{softmax.largest} + logit_of_key(negated_keys[token]);
    }

    WEFT_HOST_DEVICE double mean(std::int64_t token, const FixedSoftmax& softmax, std::int64_t ids) const {
        const double farthest = spread(token, softmax);
        return std::isfinite(farthest) ? static_cast<double>(sums[token]) / softmax.largest_mass * farthest /
                                             static_cast<double>(ids)
                                       : farthest;
    }

    const std::int64_t* negated_keys;  ///< [tokens]: the largest key of minus the logits, on any rank.
    std::int64_t* sums;                ///< [tokens]. They start as zeros, and are summed over the ranks.
};

/// Adds this rank's ids to the distances.
struct SumDistances {
    std::int64_t teams() const { return source.rows() * source.tiles(); }

    template <class Team>
    WEFT_HOST_DEVICE void run(const Team& team, std::int64_t item) const {
        const KeyTile<Team> tile(team, source, item);
        const FixedSoftmax softmax = tallies.softmax(tile.row);
        const double spread = distances.spread(tile.row, softmax);
        if (!std::isfinite(spread) || spread == 0) {
            return;
        }
        const double scale = softmax.largest_mass / spread;
        Tally sum{0, 0};
        tile.each([&](int i) {
            if (tile.keys[i] != no_key) {
                sum.mass += llrint((double{softmax.largest} - logit_of_key(tile.keys[i])) * scale);
            }
        });
        sum = team.reduce(sum, SumOfTallies{});
        if (team.member() == 0) {
            team.add(&distances.sums[tile.row], sum.mass);
        }
    }

    KeySource source;
    Tallies tallies;
    Distances distances;
};

/// As LossRows::finish, without the rows' summaries.
struct WriteLosses {
    std::int64_t threads() const { return rows.tokens; }

    WEFT_HOST_DEVICE void run(std::int64_t token) const {
        const FixedSoftmax softmax = tallies.softmax(token);
        const std::int64_t total = tallies.all(token).mass;
        const bool is_defined = softmax.is_defined();
        rows.softmaxes[token] = {
            softmax.largest, is_defined ? static_cast<float>(total) / softmax.largest_mass : not_a_number};
        rows.targets.report_if_bad(token);
        if (rows.targets.is_ignored(token)) {
            losses.set(token, 0, 0);
        } else {
            losses.set(
                token, 0,
                is_defined && !rows.targets.is_bad(token) ? loss(token, softmax, total) : not_a_number);
        }
    }

    /// A term of no weight is left out, as it may be infinite.
    WEFT_HOST_DEVICE float loss(std::int64_t token, const FixedSoftmax& softmax, std::int64_t total) const {
        const auto target_logit = bits_as<float>(static_cast<std::int32_t>(target_bits[token]));
        const float of_target = 0 - softmax.log_probability(target_logit, total);
        if (rows.smoothing == 0) {
            return of_target;
        }
        const double of_all =
            distances.mean(token, softmax, rows.targets.vocabulary_size) + softmax.log_sum(total);
        return static_cast<float>(rows.smoothing * of_all +
                                  (rows.smoothing < 1 ? (1.0 - rows.smoothing) * of_target : 0));
    }

    LossRows rows;
    Tallies tallies;
    const std::int64_t* target_bits;  ///< As in PickedLogits.
    Distances distances;              ///< Only read with smoothing.
    MatrixRef losses;                 ///< A column.
};

}  // namespace weft::detail

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <weft/group.hpp>

#include "check.hpp"
#include "group_state.hpp"

namespace weft::detail {

/// Whether each rank holds its own part of the tokens, or all of them.
enum class Spread : std::uint8_t { scattered, replicated };

/// What a call's options say about its tokens.
struct TokenSplit {
    Spread spread = Spread::replicated;
    std::optional<std::int64_t> total{};
    std::optional<Partition> partition{};  ///< Of the first axis.
};

/// The likely cause if ranks differ in their tokens.
constexpr std::string_view advice_on(Spread spread) {
    return spread == Spread::scattered ? "under sequence_parallel, ranks that hold unequal numbers of tokens "
                                         "must all pass the same total_tokens or token_partition"
                                       : "without sequence_parallel, every rank must hold all tokens";
}

/// Gives a group's calls these surroundings, for as long as it lives.
class CallScope {
public:
    CallScope(const Group& group, const GroupState::Surroundings& surroundings)
        : current_(group.state().surroundings()), outer_(std::exchange(current_, surroundings)) {}
    CallScope(const CallScope&) = delete;
    CallScope& operator=(const CallScope&) = delete;
    ~CallScope() { current_ = outer_; }

private:
    GroupState::Surroundings& current_;
    GroupState::Surroundings outer_;
};

/// The tokens of one call, and which rank holds which.
class Tokens {
public:
    /// From a tensor that holds all tokens. A given total or partition must agree with it.
    static Tokens of_whole(const Check& check, const Group& group, const TokenSplit& split,
                           std::string_view name, const TensorView& whole);
    /// From a tensor that holds this rank's own. Without a total or a partition, all ranks hold equally many.
    static Tokens of_own(const Check& check, const Group& group, const TokenSplit& split,
                         std::string_view name, const TensorView& own);

    const Group& group() const { return group_; }
    Spread spread() const { return spread_; }
    std::int64_t total() const { return partition_.total(); }
    /// The rows of each rank. Replicated tokens have one too, by which the ranks share out a reduction.
    const Partition& partition() const { return partition_; }
    /// This rank's part of the partition.
    Range block() const { return partition_.range(group_.rank()); }
    /// The rank `distance` places further round the group. A negative distance goes back.
    int neighbour(int distance) const { return (group_.rank() + distance + group_.size()) % group_.size(); }

    /// Some of the rows as tokens of their own, split as `rows` says. Replicated ones are split evenly.
    Tokens part(const Partition& rows) const {
        return {group_, {spread_, rows.total(), rows}, {rows.total(), 1}};
    }

    /// The shape of a tensor with all tokens.
    Shape whole_shape(std::int64_t features) const { return shape_.with(-1, features); }
    /// The shape of a tensor with the tokens that this rank holds.
    Shape own_shape(std::int64_t features) const;

    /// While the result lives, calls that fail because the ranks differ say what to check in the tokens.
    [[nodiscard]] CallScope advise() const { return {group_, {.advice = advice_on(spread_)}}; }
    /// Ends the message about a tensor with the wrong number of tokens.
    std::string explain_split() const;

private:
    Tokens(Group group, const TokenSplit& split, const Shape& whole_shape);

    Group group_;
    Spread spread_;
    Shape shape_;
    Partition partition_;
    std::int64_t own_length_;  // Of the first axis.
};

}  // namespace weft::detail

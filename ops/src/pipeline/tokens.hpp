#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <weft/group.hpp>

#include "check.hpp"

namespace weft::detail {

/// Whether each rank holds its own part of the tokens, or all of them.
enum class Spread : std::uint8_t { scattered, replicated };

/// The tokens of one call, and which rank holds which.
class Tokens {
public:
    /// From a tensor that holds all tokens. A given `total` must agree with it.
    static Tokens of_whole(const Check& check, const Group& group, Spread spread, std::string_view name,
                           const TensorView& whole, std::optional<std::int64_t> total);
    /// From a tensor that holds this rank's own. Without `total`, all ranks hold equally many.
    static Tokens of_own(const Check& check, const Group& group, Spread spread, std::string_view name,
                         const TensorView& own, std::optional<std::int64_t> total);

    const Group& group() const { return group_; }
    Spread spread() const { return spread_; }
    std::int64_t total() const { return partition_.total(); }
    /// The rows of each rank. Replicated tokens have one too, by which the ranks share out a reduction.
    const Partition& partition() const { return partition_; }
    /// This rank's part of the partition.
    Range block() const { return partition_.range(group_.rank()); }
    /// The rank `distance` places further round the group. A negative distance goes back.
    int neighbour(int distance) const { return (group_.rank() + distance + group_.size()) % group_.size(); }

    /// The shape of a tensor with all tokens.
    Shape whole_shape(std::int64_t features) const { return shape_.with(-1, features); }
    /// The shape of a tensor with the tokens that this rank holds.
    Shape own_shape(std::int64_t features) const;

private:
    Tokens(Group group, Spread spread, const Shape& whole_shape);

    Group group_;
    Spread spread_;
    Shape shape_;
    Partition partition_;
};

}  // namespace weft::detail

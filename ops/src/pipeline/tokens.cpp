#include "pipeline/tokens.hpp"

#include <algorithm>
#include <utility>
#include <vector>

namespace weft::detail {
namespace {

std::int64_t rows_of(const Shape& shape) {
    return shape.with(-1, 1).element_count();
}

/// How many rows one index of the first axis stands for: b in [s, b, k].
std::int64_t rows_per_index(const Shape& shape) {
    return rows_of(shape.with(0, 1));
}

/// No rank owns replicated tokens, so their reduction is shared out by rows, even for a shape of [1, s, k].
Partition split_rows(const Shape& shape, int ranks, const TokenSplit& split) {
    const bool is_scattered = split.spread == Spread::scattered;
    const std::int64_t unit = is_scattered ? rows_per_index(shape) : 1;
    if (!is_scattered || !split.partition) {
        return Partition::balanced(rows_of(shape), ranks, std::max<std::int64_t>(unit, 1));
    }
    if (unit == 1) {
        return *split.partition;
    }
    std::vector<std::int64_t> sizes(static_cast<std::size_t>(ranks));
    for (int rank = 0; rank < ranks; ++rank) {
        sizes[rank] = unit * split.partition->size(rank);
    }
    return Partition::from_sizes(sizes);
}

std::int64_t own_length(const Group& group, const TokenSplit& split, std::int64_t length) {
    if (split.spread == Spread::replicated) {
        return length;
    }
    return (split.partition ? *split.partition : Partition::balanced(length, group.size()))
        .size(group.rank());
}

void check_parts(const Check& check, const Group& group, const Partition& partition) {
    check.that(partition.parts() == group.size(), "token_partition has {} parts, but the group has {} ranks",
               partition.parts(), group.size());
}

void check_activation(const Check& check, std::string_view name, const TensorView& view) {
    check.input(name, view);
    check.that(view.axes() >= 2, "{} is {}, but needs an axis of tokens before its features", name, view);
}

}  // namespace

Tokens::Tokens(Group group, const TokenSplit& split, const Shape& whole_shape)
    : group_(std::move(group)),
      spread_(split.spread),
      shape_(whole_shape),
      partition_(split_rows(whole_shape, group_.size(), split)),
      own_length_(own_length(group_, split, whole_shape[0])) {}

Tokens Tokens::of_whole(const Check& check, const Group& group, const TokenSplit& split,
                        std::string_view name, const TensorView& whole) {
    check_activation(check, name, whole);
    const std::int64_t rows = rows_of(whole.shape());
    const char* const reason = split.spread == Spread::replicated ? "without sequence_parallel " : "";
    check.that(split.total.value_or(rows) == rows, "total_tokens is {}, but {}{} holds all tokens and is {}",
               split.total.value_or(rows), reason, name, whole);
    if (split.partition) {
        check_parts(check, group, *split.partition);
        check.that(split.partition->total() == whole.size(0),
                   "token_partition splits a first axis of {}, but {}{} holds all tokens and is {}",
                   split.partition->total(), reason, name, whole);
    }
    return {group, split, whole.shape()};
}

Tokens Tokens::of_own(const Check& check, const Group& group, const TokenSplit& split, std::string_view name,
                      const TensorView& own) {
    if (split.spread == Spread::replicated) {
        return of_whole(check, group, split, name, own);
    }
    check_activation(check, name, own);
    std::int64_t length = own.size(0) * group.size();
    if (split.partition) {
        check_parts(check, group, *split.partition);
        length = split.partition->total();
    }
    if (split.total) {
        const std::int64_t rows = *split.total;
        const std::int64_t unit = rows_per_index(own.shape());
        check.that(rows >= 0, "total_tokens is {}, but cannot be negative", rows);
        check.that(unit == 0 ? rows == 0 : rows % unit == 0,
                   "total_tokens is {}, but {} is {}, so tokens come in multiples of {}", rows, name, own,
                   unit);
        const std::int64_t stated = unit == 0 ? length : rows / unit;
        check.that(!split.partition || stated == length,
                   "total_tokens is {}, but token_partition splits a first axis of {}, and {} is {}", rows,
                   length, name, own);
        length = stated;
    }

    Tokens tokens(group, split, own.shape().with(0, length));
    if (tokens.own_length_ != own.size(0)) {
        check.fail("{} is {}, which is the wrong number of tokens: {}", name, own, tokens.explain_split());
    }
    return tokens;
}

Shape Tokens::own_shape(std::int64_t features) const {
    Shape shape = whole_shape(features);
    shape[0] = own_length_;
    return shape;
}

std::string Tokens::explain_split() const {
    if (spread_ == Spread::replicated) {
        return fmt::format("without sequence_parallel, every rank holds all {} tokens", total());
    }
    return fmt::format(
        "this rank's share is tokens {} of {}. Pass only those, and count all ranks' in any total_tokens. "
        "For another split pass token_partition, or turn a layer's sequence_parallel off if every rank "
        "holds all tokens",
        block(), total());
}

}  // namespace weft::detail

#include "pipeline/tokens.hpp"

#include <algorithm>
#include <utility>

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
Partition split_rows(const Shape& shape, int ranks, Spread spread) {
    const std::int64_t unit = spread == Spread::scattered ? rows_per_index(shape) : 1;
    return Partition::balanced(rows_of(shape), ranks, std::max<std::int64_t>(unit, 1));
}

void check_activation(const Check& check, std::string_view name, const TensorView& view) {
    check.input(name, view);
    check.that(view.axes() >= 2, "{} is {}, but needs an axis of tokens before its features", name, view);
}

}  // namespace

Tokens::Tokens(Group group, Spread spread, const Shape& whole_shape)
    : group_(std::move(group)),
      spread_(spread),
      shape_(whole_shape),
      partition_(split_rows(whole_shape, group_.size(), spread)) {}

Tokens Tokens::of_whole(const Check& check, const Group& group, Spread spread, std::string_view name,
                        const TensorView& whole, std::optional<std::int64_t> total) {
    check_activation(check, name, whole);
    const std::int64_t rows = rows_of(whole.shape());
    check.that(total.value_or(rows) == rows, "total_tokens is {}, but {} holds all tokens and is {}",
               total.value_or(rows), name, whole);
    return {group, spread, whole.shape()};
}

Tokens Tokens::of_own(const Check& check, const Group& group, Spread spread, std::string_view name,
                      const TensorView& own, std::optional<std::int64_t> total) {
    if (spread == Spread::replicated) {
        return of_whole(check, group, spread, name, own, total);
    }
    check_activation(check, name, own);
    const std::int64_t unit = rows_per_index(own.shape());
    const std::int64_t rows = total.value_or(rows_of(own.shape()) * group.size());
    check.that(rows >= 0, "total_tokens is {}, but cannot be negative", rows);
    check.that(unit == 0 ? rows == 0 : rows % unit == 0,
               "total_tokens is {}, but {} is {}, so tokens come in multiples of {}", rows, name, own, unit);

    const std::int64_t length = unit == 0 ? own.size(0) * group.size() : rows / unit;
    Tokens tokens(group, spread, own.shape().with(0, length));
    check.that(tokens.own_shape(own.size(-1)) == own.shape(), "{} is {}, but this rank holds tokens {} of {}",
               name, own, tokens.block(), rows);
    return tokens;
}

Shape Tokens::own_shape(std::int64_t features) const {
    Shape shape = whole_shape(features);
    if (spread_ == Spread::scattered) {
        shape[0] = Partition::balanced(shape[0], group_.size()).size(group_.rank());
    }
    return shape;
}

}  // namespace weft::detail

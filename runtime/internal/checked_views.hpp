#pragma once

#include <string_view>

#include "check.hpp"

namespace weft::detail {

/// A tensor of a call that is being validated. It borrows its name and its view.
struct CheckedView {
    std::string_view name;
    const TensorView* view;
    bool written;
};

/// Appends `next` to a call's `views`. Throws if it overlaps one of them, and either is an output.
template <class Views>
void add_apart(const Check& check, Views& views, const CheckedView& next) {
    for (const CheckedView& earlier : views) {
        if (next.written || earlier.written) {
            check.apart(earlier.name, *earlier.view, next.name, *next.view);
        }
    }
    views.push_back(next);
}

}  // namespace weft::detail

#pragma once

// Runs one check in every setting that a collective must work in.

#include <functional>

#include "comm/fixtures.hpp"

/// Calls `function`, or calls `function_async` and waits for it, as the setting says.
#define EITHER_FORM(setting, function, ...) \
    ((setting).is_async ? function##_async(__VA_ARGS__).wait((setting).stream) : function(__VA_ARGS__))

namespace weft::test {

struct Setting {
    const Group& group;
    Stream& stream;
    bool is_async;
    bool is_over_mpi = false;
};

using SettingCheck = std::function<void(const Setting&)>;

/// Both forms, on each transport: in the world, and in a group of one. Then on the host: in a subgroup whose
/// ranks are not the world's and whose messages travel in small pieces, and over a bootstrap callback.
void for_each_setting(const SettingCheck& check);

/// A tensor as the host knows it.
struct Known {
    Shape shape;
    Values values;

    /// Holding pattern(seed).
    static Known of(const Shape& shape, int seed) { return {shape, pattern(seed, shape.element_count())}; }
    /// Holding the sum of the patterns of ranks [0, ranks).
    static Known sum_of(const Shape& shape, int ranks) {
        return {shape, summed_pattern(ranks, shape.element_count())};
    }

    Known slice(int axis, Range range) const;
    GuardedTensor upload(DType dtype, Stream& stream, const Layout& layout = {}) const;
};

/// Whether the tensor has just these values, and its guards are intact.
Verdict holds(const GuardedTensor& tensor, const Known& expected, Stream& stream);

}  // namespace weft::test

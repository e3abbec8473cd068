#pragma once

// The operators at the borders of a tensor-parallel region. Each is linear, so its backward is its adjoint
// and needs nothing saved. They follow Group's rules.

#include <cstdint>
#include <optional>

#include <weft/group.hpp>

namespace weft {

/// A tensor is replicated (all ranks hold it), partial (it is the sum of the ranks') or split along an axis.
enum class Region : std::uint8_t {
    copy,            ///< Replicated, for work that differs by rank. Identity; backward all-reduces.
    reduce,          ///< Partial to replicated. All-reduce; backward is the identity.
    gather,          ///< Split to replicated, for work that all ranks repeat. All-gather; backward slices.
    gather_copy,     ///< Split, for work that differs by rank. All-gather; backward reduce-scatters.
    scatter,         ///< Replicated to split. Slice; backward all-gathers.
    reduce_scatter,  ///< Partial to split. Reduce-scatter; backward all-gathers.
};

/// As in ReduceScatterOptions. Give backward the same as forward.
struct RegionOptions {
    std::optional<Partition> partition{};
    int axis = 0;
    bool in_f32 = false;
};

/// Writes y and leaves x as it is, unless the smaller of the two is this rank's own slice of the larger, or
/// they are the same view. An identity then costs nothing.
void region_forward(const Group& group, Region region, const TensorView& x, const TensorView& y,
                    Stream& stream, const RegionOptions& options = {});
Pending region_forward_async(const Group& group, Region region, const TensorView& x, const TensorView& y,
                             Stream& stream, const RegionOptions& options = {});

/// Likewise writes dx, shaped like x, from dy, shaped like y.
void region_backward(const Group& group, Region region, const TensorView& dy, const TensorView& dx,
                     Stream& stream, const RegionOptions& options = {});
Pending region_backward_async(const Group& group, Region region, const TensorView& dy, const TensorView& dx,
                              Stream& stream, const RegionOptions& options = {});

}  // namespace weft

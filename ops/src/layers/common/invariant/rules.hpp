#pragma once

// What layers need for GemmPolicy::invariant, and how they refuse the rest. gemm/invariant/ has the slices.

#include <cstdint>
#include <string_view>

#include "layers/common/calls.hpp"

namespace weft::detail {

/// `option` is the one that needs a slice for each rank.
void check_slice_ranks(const Check& check, std::string_view option, int ranks);

/// What each of at most 8 ranks holds of `total`, when its slices are whole runs of `unit`.
Partition partition_in_slices(std::int64_t total, int ranks, std::int64_t unit);

/// Whether no slice of `total` features ends inside a run of `unit`.
bool slices_keep_whole(std::int64_t total, std::int64_t unit);

/// The LinearTensors::sliced_features of a weight whose inputs are split so. All ranks get the same answer.
std::int64_t sliced_features_of(const Partition& inputs);

/// Refuses a valid weight, or stack of them, that is split by input features and cannot be summed in slices.
void check_sliced(const Check& check, const Group& group, const LinearTensors& linear,
                  const LinearNames& names = {});

/// The same for the last weight of a forward with these options, if they are invariant.
void check_invariant_output(const Check& check, const Group& group, const LinearTensors& linear,
                            DType working_type, const ForwardOptions& options, const LinearNames& names = {});

/// Gradients are outside the promise, so they do not pay for it.
inline GemmPolicy for_gradients(GemmPolicy policy) {
    policy.invariant = false;
    return policy;
}

}  // namespace weft::detail

#include "layers/common/invariant/rules.hpp"

#include <vector>

#include "gemm/invariant/slices.hpp"
#include "gemm/validate.hpp"
#include "layers/common/weight_formats.hpp"

namespace weft {
namespace detail {

void check_slice_ranks(const Check& check, std::string_view option, int ranks) {
    check.that(ranks <= slice_count, "{} is set, which takes at most {} ranks, but the group has {}", option,
               slice_count, ranks);
}

Partition partition_in_slices(std::int64_t total, int ranks, std::int64_t unit) {
    std::vector<std::int64_t> sizes(static_cast<std::size_t>(ranks));
    for (int rank = 0; rank < ranks; ++rank) {
        sizes[rank] = sliced_shard(total, ranks, rank, unit).size();
    }
    return Partition::from_sizes(sizes);
}

bool slices_keep_whole(std::int64_t total, std::int64_t unit) {
    for (int slice = 0; slice < slice_count; ++slice) {
        if (const std::int64_t end = slice_range(total, slice).end; end != total && end % unit != 0) {
            return false;
        }
    }
    return true;
}

std::int64_t sliced_features_of(const Partition& inputs) {
    const bool is_sliced =
        inputs.parts() <= slice_count && inputs == slice_partition(inputs.total(), inputs.parts());
    return is_sliced ? inputs.total() : 0;
}

void check_sliced(const Check& check, const Group& group, const LinearTensors& linear,
                  const LinearNames& names) {
    const std::int64_t own = weight_shape(linear)[1];
    const std::int64_t total =
        group.size() == 1 && linear.sliced_features == 0 ? own : linear.sliced_features;
    check.that(total > 0 || (total == 0 && group.size() == 1),
               "policy.invariant is set, but the ranks do not hold whole slices of the inputs of {}. Set "
               "parameters.whole_slices on the layer, or split your own tensors as slice_partition does and "
               "set sliced_features",
               names.weight);
    const Range expected = sliced_shard(total, group.size(), group.rank());
    check.that(expected.size() == own,
               "policy.invariant is set, so this rank must hold the inputs {} of the {} sliced_features, but "
               "{} has {}",
               expected, total, names.weight, own);
    check.that(
        slices_keep_whole(total, cut_unit(linear.format, 1)),
        "policy.invariant is set, but a slice of the {} inputs of {} ends inside a block of scales ({})",
        total, names.weight, describe(linear.format));
}

void check_invariant_output(const Check& check, const Group& group, const LinearTensors& linear,
                            DType working_type, const ForwardOptions& options, const LinearNames& names) {
    if (!options.policy.invariant) {
        return;
    }
    check.that(!linear.lora_a,
               "policy.invariant is set, but {} has an adapter, whose sums each rank rounds by itself",
               names.weight);
    check.that(
        !is_quantized(linear.format) || linear.format.input != InputScaling::token || options.weight_only,
        "policy.invariant is set, but {} scales its input by token, and so by the features that a rank "
        "holds. Set weight_only",
        names.weight);
    check_sliced(check, group, linear, names);
    validate_invariance(check, options.policy, working_type, group.device());
}

}  // namespace detail

Partition slice_partition(std::int64_t features, int ranks) {
    const detail::Check check("slice_partition");
    check.that(features >= 0, "features is {}, but cannot be negative", features);
    check.that(ranks >= 1 && ranks <= detail::slice_count, "ranks is {}, but must be from 1 to {}", ranks,
               detail::slice_count);
    return detail::partition_in_slices(features, ranks, detail::slice_unit);
}

}  // namespace weft

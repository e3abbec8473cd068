#include "layers/common/linear_spec.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "gemm/invariant/slices.hpp"
#include "layers/common/invariant/rules.hpp"

namespace weft::detail {

LinearSpec column_spec(std::string prefix, const Shape& shape, Range features, bool bias,
                       const WeightFormat& format) {
    LinearSpec spec{
        .prefix = std::move(prefix), .weight = Shard::along(shape, 0, features), .format = format};
    if (bias) {
        spec.bias = Shard::along({shape[0]}, 0, features);
    }
    return spec;
}

LinearSpec row_spec(const Group& group, std::string prefix, const Shape& shape, Range features, bool bias,
                    const WeightFormat& format) {
    LinearSpec spec{.prefix = std::move(prefix),
                    .weight = Shard::along(shape, 1, features),
                    .format = format,
                    .cut_axis = 1};
    if (bias) {
        spec.bias = on_every_rank(Shard::whole({shape[0]}), group);
    }
    return spec;
}

Shard on_every_rank(Shard shard, const Group& group) {
    shard.replicas = group.size();
    shard.replica_index = group.rank();
    return shard;
}

Shard stacked(const std::optional<Shard>& stack, Shard shard) {
    if (stack) {
        Shape shape = stack->global_shape;
        for (const std::int64_t size : shard.global_shape) {
            shape.push_back(size);
        }
        shard.global_shape = shape;
        shard.ranges.insert(shard.ranges.begin(), stack->ranges.front());
    }
    return shard;
}

Partition split_features(const Check& check, const Group& group, std::string_view name, std::int64_t total,
                         const FeatureCuts& cuts) {
    check.that(total > 0, "{} is {}, but must be positive", name, total);
    check.that(cuts.multiple_of > 0 && total % cuts.multiple_of == 0,
               "multiple_of is {}, but must divide {}, which is {}", cuts.multiple_of, name, total);
    return split_vocabulary(check, group, name, total, cuts);
}

Partition split_vocabulary(const Check& check, const Group& group, std::string_view name, std::int64_t total,
                           const FeatureCuts& cuts) {
    const auto [multiple_of, block, whole_slices] = cuts;
    check.that(total > 0, "{} is {}, but must be positive", name, total);
    check.that(multiple_of > 0, "multiple_of is {}, but must be positive", multiple_of);
    // The least common multiple, but no more than the total, so that it cannot overflow.
    const std::int64_t factor = block / std::gcd(block, multiple_of);
    const std::int64_t unit = multiple_of > total / factor ? total : multiple_of * factor;
    if (whole_slices) {
        check_slice_ranks(check, "parameters.whole_slices", group.size());
        check.that(slices_keep_whole(total, unit),
                   "parameters.whole_slices is set, but a slice of the {} {} ends inside a run of {} that "
                   "multiple_of or a block of scales keeps whole",
                   total, name, unit);
        return slice_partition(total, group.size());
    }
    if (total % unit == 0) {
        return Partition::balanced(total, group.size(), unit);
    }
    std::vector<std::int64_t> sizes(static_cast<std::size_t>(group.size()));
    for (int rank = 0; rank < group.size(); ++rank) {
        sizes[rank] = split_in_units(total, group.size(), rank, unit).size();
    }
    return Partition::from_sizes(sizes);
}

}  // namespace weft::detail

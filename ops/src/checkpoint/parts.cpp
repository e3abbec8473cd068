#include "checkpoint/parts.hpp"

#include <algorithm>
#include <array>

#include <weft/objects.hpp>

namespace weft::detail {
namespace {

/// A description is one of these for each tensor, each followed by the tensor's name.
struct Record {
    Shape global_shape;
    std::array<Range, Shape::max_axes> ranges;
    std::size_t name_length;
    DType dtype;
    bool is_replica;
};

std::int64_t element_count(const Shard& shard) {
    return shard.local_shape().element_count();
}

void check_coverage(const JoinedTensor& tensor, const Check& check) {
    std::int64_t covered = 0;
    for (auto part = tensor.parts.begin(); part != tensor.parts.end(); ++part) {
        for (auto earlier = tensor.parts.begin(); earlier != part; ++earlier) {
            check.that(element_count(intersection(earlier->shard, part->shard)) == 0,
                       "the parts of '{}' on ranks {} and {} overlap, and neither has a replica_index",
                       tensor.entry.name, earlier->rank, part->rank);
        }
        covered += element_count(part->shard);
    }
    check.that(covered == tensor.entry.shape.element_count(),
               "the ranks' parts of '{}' hold only {} of the elements of {}", tensor.entry.name, covered,
               tensor.entry.shape);
}

}  // namespace

std::string describe_parts(std::span<const ShardedTensor> tensors) {
    std::string description;
    for (const auto& [name, tensor, shard] : tensors) {
        Record record{shard.global_shape, {}, name.size(), tensor.dtype(), shard.replica_index != 0};
        std::ranges::copy(shard.ranges, record.ranges.begin());
        description += Serializer<Record>::encode(record) + name;
    }
    return description;
}

JoinedTensors join_parts(const std::vector<std::string>& descriptions, const Check& check) {
    JoinedTensors joined;
    for (int rank = 0; rank < std::ssize(descriptions); ++rank) {
        std::string_view rest = descriptions[rank];
        for (std::size_t index = 0; !rest.empty(); ++index) {
            const Record record = Serializer<Record>::decode(rest.substr(0, sizeof(Record)));
            const std::string name(rest.substr(sizeof(Record), record.name_length));
            rest.remove_prefix(sizeof(Record) + name.size());

            const Shape& shape = record.global_shape;
            auto& [entry, parts] =
                joined.try_emplace(name, JoinedTensor{{name, record.dtype, shape}, {}}).first->second;
            check.that(entry.dtype == record.dtype && entry.shape == shape,
                       "'{}' is {}{} on rank {}, but was first given as {}{}", name, record.dtype, shape,
                       rank, entry.dtype, entry.shape);
            const Shard shard{shape, {record.ranges.begin(), record.ranges.begin() + shape.axes()}};
            if (!record.is_replica && element_count(shard) > 0) {
                parts.push_back({rank, index, shard});
            }
        }
    }
    for (const auto& named : joined) {
        check_coverage(named.second, check);
    }
    return joined;
}

Shard intersection(const Shard& first, const Shard& second) {
    Shard common = first;
    for (std::size_t axis = 0; axis < common.ranges.size(); ++axis) {
        Range& range = common.ranges[axis];
        range.begin = std::max(range.begin, second.ranges[axis].begin);
        range.end = std::max(range.begin, std::min(range.end, second.ranges[axis].end));
    }
    return common;
}

}  // namespace weft::detail

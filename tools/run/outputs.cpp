#include "run/outputs.hpp"

#include <array>
#include <utility>

#include <weft/copy.hpp>

namespace weft::tools {
namespace {

// Every rank's size along the first axis, and along the last.
std::array<Partition, 2> gather_sizes(const TensorView& part, const Group& group, Stream& stream) {
    const std::array<std::int64_t, 2> mine{part.size(0), part.size(-1)};
    const Tensor all({group.size(), 2}, DType::i64, stream);
    const TensorView own_row = all.rows({group.rank(), group.rank() + 1});
    copy_from_host(host_view(mine.data(), {1, 2}), own_row, stream);
    group.all_gather(own_row, all, stream);
    return {Partition::from_sizes(to_vector<std::int64_t>(all.columns({0, 1}), stream)),
            Partition::from_sizes(to_vector<std::int64_t>(all.columns({1, 2}), stream))};
}

}  // namespace

void Outputs::add(const std::string& name, Tensor whole) {
    named_.push_back({name, whole});
    owned_.push_back(std::move(whole));
}

void Outputs::gather(const std::string& name, const TensorView& part, const Shard& shard, const Group& group,
                     Stream& stream) {
    Tensor whole(shard.global_shape, part.dtype(), stream);
    if (whole.element_count() > 0) {
        const auto [first, last] = gather_sizes(part, group, stream);
        if (first.total() == whole.size(0)) {
            group.all_gather(part, whole, stream, {.partition = first});
        } else if (last.total() == whole.size(-1)) {
            group.all_gather(part.as_matrix().transposed(), whole.as_matrix().transposed(), stream,
                             {.partition = last});
        } else {
            copy(part, whole, stream);
        }
    }
    stream.synchronize();
    if (group.rank() == 0) {
        add(name, std::move(whole));
    }
}

void Outputs::write(const std::string& path, Stream& stream) const {
    write_safetensors(named_, path, stream);
}

}  // namespace weft::tools

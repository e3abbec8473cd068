#include <algorithm>
#include <cstddef>
#include <set>

#include <fmt/format.h>

#include <weft/copy.hpp>
#include <weft/safetensors.hpp>

#include "check.hpp"
#include "files/atomic_file.hpp"
#include "files/blocks.hpp"
#include "files/json.hpp"
#include "files/safetensors_header.hpp"

namespace weft {
namespace {

using detail::Check;
using detail::json_string;

// Wider types come first, which aligns every tensor to its element.
std::vector<const NamedTensor*> in_file_order(std::span<const NamedTensor> tensors, const Check& check) {
    std::vector<const NamedTensor*> ordered;
    std::set<std::string_view> names;
    for (const NamedTensor& entry : tensors) {
        check.input(entry.name, entry.tensor);
        check.that(entry.name != detail::metadata_key, "the format reserves the name '{}'", entry.name);
        check.that(names.insert(entry.name).second, "two tensors are named '{}'", entry.name);
        ordered.push_back(&entry);
    }
    std::ranges::stable_sort(ordered, std::greater(),
                             [](const NamedTensor* entry) { return size_of(entry->tensor.dtype()); });
    return ordered;
}

std::string make_header(const std::vector<const NamedTensor*>& ordered, const Metadata& metadata,
                        const Check& check) {
    std::vector<std::string> members;
    if (!metadata.empty()) {
        std::vector<std::string> pairs;
        for (const auto& [key, value] : metadata) {
            pairs.push_back(json_string(key, check) + ":" + json_string(value, check));
        }
        members.push_back(fmt::format(R"("{}":{{{}}})", detail::metadata_key, fmt::join(pairs, ",")));
    }
    std::int64_t offset = 0;
    for (const NamedTensor* entry : ordered) {
        const TensorView& tensor = entry->tensor;
        members.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                      json_string(entry->name, check), detail::stored_type_of(tensor.dtype()),
                                      fmt::join(tensor.shape(), ","), offset, offset + tensor.bytes()));
        offset += tensor.bytes();
    }
    std::string header = fmt::format("{{{}}}", fmt::join(members, ","));
    header.resize((header.size() + 7) / 8 * 8, ' ');
    check.that(std::ssize(header) <= detail::max_json_bytes, "a header of {} bytes is past the limit of {}",
               header.size(), detail::max_json_bytes);
    return header;
}

}  // namespace

void write_safetensors(std::span<const NamedTensor> tensors, const std::filesystem::path& path,
                       Stream& stream, const WriteOptions& options) {
    const Check check("write_safetensors", stream.device());
    const std::vector<const NamedTensor*> ordered = in_file_order(tensors, check);
    const std::string header = make_header(ordered, options.metadata, check);
    const std::uint64_t length = header.size();
    stream.synchronize();  // A failure of queued work must keep the file from appearing, even an empty one.

    detail::AtomicFile file(path);
    file.append(std::as_bytes(std::span(&length, 1)));
    file.append(std::as_bytes(std::span(header)));
    std::vector<std::byte> staging;
    const auto append = [&](const Shard& /*block*/, const TensorView& slice) {
        staging.resize(static_cast<std::size_t>(slice.bytes()));
        copy_to_host(slice, {staging.data(), slice.dtype(), slice.shape(), Location{}}, stream);
        file.append(staging);
    };
    for (const NamedTensor* entry : ordered) {
        detail::for_each_block(Shard::whole(entry->tensor.shape()), entry->tensor, entry->tensor.dtype(),
                               append);
    }
    file.commit();
}

}  // namespace weft

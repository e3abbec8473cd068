// libFuzzer's entry to the safetensors reader. Any input must load or throw FileError.
//
// An input that opens with a brace is JSON: an index if it names a weight_map, and otherwise a header, whose
// data follows the first line break and whose length is filled in here. Any other input is a whole file.

#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include <weft/error.hpp>
#include <weft/safetensors.hpp>

#include "../support/scratch_folder.hpp"

namespace {

std::string file_of(std::string_view text) {
    const std::string_view header = text.substr(0, text.find('\n'));
    const std::uint64_t length = header.size();
    std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
    return file.append(header).append(text.substr(std::min(header.size() + 1, text.size())));
}

/// Reads all of it, and then the second half of its last axis.
void read_tensor(const weft::SafetensorsReader& reader, const std::string& name, std::uintmax_t file_bytes) {
    static weft::Stream stream = weft::Device::cpu().make_stream();
    const weft::Shape shape = reader.shape(name);
    const weft::DType dtype = reader.dtype(name);
    if (static_cast<std::uintmax_t>(shape.element_count() * size_of(dtype)) > file_bytes) {
        std::abort();  // A header made the caller allocate more than the file holds.
    }
    const weft::Tensor whole(shape, dtype, stream);
    reader.read(name, whole, stream);
    if (shape.axes() > 0) {
        weft::Shard half = weft::Shard::whole(shape);
        half.ranges.back().begin = shape[-1] / 2;
        reader.read(name, whole.columns(half.ranges.back()), stream, {.shard = half});
    }
}

/// False if it threw FileError. Anything else ends the run.
template <class Function>
bool succeeds(const Function& function) {
    try {
        function();
        return true;
    } catch (const weft::FileError&) {
        return false;
    }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer looks for this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    static const weft::test::ScratchFolder folder;
    static const std::filesystem::path shard =
        folder.write("shard", file_of(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})"
                                      "\nxy"));

    const std::string_view input(reinterpret_cast<const char*>(data), size);
    const bool is_json = input.starts_with('{');
    const bool is_index = is_json && input.find("weight_map") != std::string_view::npos;
    const std::filesystem::path path =
        is_index ? folder.write("index.json", input) : folder.write("file", is_json ? file_of(input) : input);
    succeeds([&] {
        const weft::SafetensorsReader reader(path);
        for (const std::string& name : reader.names()) {
            succeeds([&] { read_tensor(reader, name, file_size(is_index ? shard : path)); });
        }
    });
    std::filesystem::remove(path);  // Or a later index could name it.
    return 0;
}

#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "files/input_file.hpp"
#include "files/safetensors_header.hpp"

namespace weft::detail {

/// The open files behind a path, and which of them holds each tensor.
struct SafetensorsContents {
    struct Entry {
        StoredTensor tensor;
        std::size_t file;  ///< An index into `files`.
    };

    std::filesystem::path path;
    std::vector<InputFile> files{};
    std::map<std::string, Entry, std::less<>> entries{};
    Metadata metadata{};
};

/// Opens a file, an index or a folder.
SafetensorsContents open_safetensors(const std::filesystem::path& path);

}  // namespace weft::detail

#pragma once

// The format: an 8-byte little-endian length, that many bytes of JSON, then the tensors' row-major data.

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <weft/safetensors.hpp>

#include "files/input_file.hpp"

namespace weft::detail {

static_assert(std::endian::native == std::endian::little, "safetensors data is read and written as it is");

constexpr std::string_view metadata_key = "__metadata__";

struct StoredTensor {
    std::string name;
    std::string type;  ///< As the file spells it: "BF16".
    std::vector<std::int64_t> sizes;
    Range bytes;  ///< From the start of the file.
};

struct SafetensorsHeader {
    std::vector<StoredTensor> tensors;  ///< In the order of their data.
    Metadata metadata;
};

/// Throws FileError unless the tensors' sizes match their bytes, and those cover the rest of the file
/// exactly.
SafetensorsHeader read_header(const InputFile& file);

std::optional<DType> dtype_of_stored(std::string_view type);
std::string_view stored_type_of(DType dtype);

}  // namespace weft::detail

#include "files/safetensors_header.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/ranges.h>

#include "files/json.hpp"

namespace weft::detail {
namespace {

struct StoredType {
    std::string_view name;
    std::int64_t bits;
    std::optional<DType> dtype{};
};

// A type that is not listed is newer than this table: only its place in the file is checked.
constexpr auto stored_types = std::to_array<StoredType>({
    {"F32", 32, DType::f32},
    {"F16", 16, DType::f16},
    {"BF16", 16, DType::bf16},
    {"F64", 64, DType::f64},
    {"I8", 8, DType::i8},
    {"U8", 8, DType::u8},
    {"I32", 32, DType::i32},
    {"I64", 64, DType::i64},
    {"F8_E4M3", 8, DType::e4m3},
    {"F8_E5M2", 8, DType::e5m2},
    {"BOOL", 8},
    {"I16", 16},
    {"U16", 16},
    {"U32", 32},
    {"U64", 64},
    {"C64", 64},
    {"F8_E8M0", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
});

constexpr std::int64_t length_bytes = sizeof(std::uint64_t);

const StoredType* find_type(std::string_view name) {
    const auto* found = std::ranges::find(stored_types, name, &StoredType::name);
    return found != stored_types.end() ? found : nullptr;
}

[[noreturn]] void refuse_other_format(std::string_view start, const Check& check) {
    const bool is_pickle = start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02") ||
                           start.starts_with("\x80\x03") || start.starts_with("\x80\x04") ||
                           start.starts_with("\x80\x05");
    check.that<FileError>(!is_pickle,
                          "this is a pickle or a zip archive (from torch.save, say): convert it to "
                          "safetensors");
    check.that<FileError>(!start.starts_with("GGUF"), "this is a GGUF file, not safetensors");
    check.that<FileError>(!start.starts_with("\x93NUMPY"), "this is a NumPy file, not safetensors");
    check.that<FileError>(std::ssize(start) > length_bytes, "truncated: {} bytes are too few for a header",
                          start.size());
    check.fail<FileError>("not a safetensors file: no JSON header follows the first 8 bytes");
}

Range locate_json(const InputFile& file) {
    const Check check = file.check();
    const std::string start = file.opening();
    if (std::ssize(start) <= length_bytes || start[length_bytes] != '{') {
        refuse_other_format(start, check);
    }
    std::uint64_t length = 0;
    file.read({0, length_bytes}, &length);
    check.that<FileError>(std::cmp_less_equal(length, max_json_bytes),
                          "the header claims {} bytes, past the limit of {}", length, max_json_bytes);
    const Range json{length_bytes, length_bytes + static_cast<std::int64_t>(length)};
    check.that<FileError>(json.end <= file.size(),
                          "truncated: the header alone needs {} bytes, and the file has {}", json.end,
                          file.size());
    return json;
}

std::vector<std::int64_t> parse_counts(const JsonMember& entry, std::string_view key, const Check& check) {
    const auto* items = entry.value.find_as<Json::Array>(key);
    check.that<FileError>(items != nullptr, "tensor '{}' has no list '{}'", entry.key, key);
    std::vector<std::int64_t> counts;
    for (const Json& item : *items) {
        const auto* count = item.as<std::int64_t>();
        check.that<FileError>(count != nullptr && *count >= 0,
                              "tensor '{}': '{}' must hold whole numbers from 0 to 2^63 - 1", entry.key, key);
        counts.push_back(*count);
    }
    return counts;
}

void check_length(const StoredTensor& tensor, const Check& check) {
    const StoredType* type = find_type(tensor.type);
    if (type == nullptr) {
        return;
    }
    // Sizes of 0 are left out of the product, so that the strides of an empty tensor cannot overflow either.
    std::int64_t bits = type->bits;
    for (const std::int64_t size : tensor.sizes) {
        const bool overflow = __builtin_mul_overflow(bits, std::max<std::int64_t>(size, 1), &bits);
        check.that<FileError>(!overflow, "tensor '{}': its size overflows 64 bits", tensor.name);
    }
    if (std::ranges::count(tensor.sizes, 0) > 0) {
        bits = 0;
    }
    check.that<FileError>(bits % 8 == 0 && bits / 8 == tensor.bytes.size(),
                          "tensor '{}': {}[{}] takes {} bytes, but its offsets span {}", tensor.name,
                          tensor.type, fmt::join(tensor.sizes, ", "), bits / 8, tensor.bytes.size());
}

StoredTensor parse_tensor(const JsonMember& entry, std::int64_t data_start, const Check& check) {
    const auto* type = entry.value.find_as<std::string>("dtype");
    check.that<FileError>(type != nullptr, "tensor '{}' has no string 'dtype'", entry.key);
    const std::vector<std::int64_t> offsets = parse_counts(entry, "data_offsets", check);
    check.that<FileError>(offsets.size() == 2 && offsets[0] <= offsets[1],
                          "tensor '{}': 'data_offsets' must be a begin and an end, in that order", entry.key);
    std::int64_t end = 0;
    check.that<FileError>(!__builtin_add_overflow(data_start, offsets[1], &end),
                          "tensor '{}': its offsets overflow 64 bits", entry.key);
    StoredTensor tensor{
        entry.key, *type, parse_counts(entry, "shape", check), {data_start + offsets[0], end}};
    check_length(tensor, check);
    return tensor;
}

Metadata parse_metadata(const Json* json, const Check& check) {
    Metadata metadata;
    if (json == nullptr) {
        return metadata;
    }
    const auto* members = json->as<Json::Object>();
    check.that<FileError>(members != nullptr, "{} is not an object", metadata_key);
    for (const auto& [key, value] : *members) {
        const auto* text = value.as<std::string>();
        check.that<FileError>(text != nullptr, "the value of '{}' in {} is not a string", key, metadata_key);
        metadata.emplace(key, *text);
    }
    return metadata;
}

void check_coverage(const std::vector<StoredTensor>& in_order, Range data, const Check& check) {
    std::int64_t covered = data.begin;
    for (const StoredTensor& tensor : in_order) {
        check.that<FileError>(tensor.bytes.begin >= covered, "tensor '{}' overlaps another", tensor.name);
        check.that<FileError>(tensor.bytes.begin == covered, "there is a hole of {} bytes before tensor '{}'",
                              tensor.bytes.begin - covered, tensor.name);
        covered = tensor.bytes.end;
    }
    check.that<FileError>(covered <= data.end, "truncated: its tensors need {} bytes, and the file has {}",
                          covered, data.end);
    check.that<FileError>(covered == data.end, "{} trailing bytes belong to no tensor", data.end - covered);
}

}  // namespace

SafetensorsHeader read_header(const InputFile& file) {
    const Check check = file.check();
    const Range json_bytes = locate_json(file);
    const Json json = parse_json_object(file.read_text(json_bytes), check);

    SafetensorsHeader header{.tensors = {}, .metadata = parse_metadata(json.find(metadata_key), check)};
    for (const JsonMember& entry : std::get<Json::Object>(json.value)) {
        if (entry.key != metadata_key) {
            header.tensors.push_back(parse_tensor(entry, json_bytes.end, check));
        }
    }
    std::ranges::sort(header.tensors, {}, [](const StoredTensor& tensor) {
        return std::pair(tensor.bytes.begin, tensor.bytes.end);
    });
    check_coverage(header.tensors, {json_bytes.end, file.size()}, check);
    return header;
}

std::optional<DType> dtype_of_stored(std::string_view type) {
    const StoredType* found = find_type(type);
    return found != nullptr ? found->dtype : std::nullopt;
}

std::string_view stored_type_of(DType dtype) {
    return std::ranges::find(stored_types, std::optional(dtype), &StoredType::dtype)->name;
}

}  // namespace weft::detail

#include "files/safetensors_contents.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <set>
#include <utility>

#include "files/json.hpp"

namespace weft::detail {
namespace {

namespace fs = std::filesystem;

// Adds the file's tensors: all of them, or those that an index has `listed` for it.
void add_file(const fs::path& path, SafetensorsContents& contents,
              const std::set<std::string>* listed = nullptr) {
    const InputFile& file = contents.files.emplace_back(path);
    SafetensorsHeader header = read_header(file);
    contents.metadata.merge(header.metadata);
    for (const StoredTensor& tensor : header.tensors) {
        if (listed == nullptr || listed->contains(tensor.name)) {
            const auto [entry, is_new] = contents.entries.try_emplace(
                tensor.name, SafetensorsContents::Entry{tensor, contents.files.size() - 1});
            file.check().that<FileError>(is_new, "tensor '{}' is also in {}, and no index says which to use",
                                         tensor.name, contents.files[entry->second.file].path().native());
        }
    }
}

// Symbolic links may still lead elsewhere: a hub cache consists of them.
bool stays_in_folder(const std::string& name) {
    const fs::path path(name);
    return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
           std::find(path.begin(), path.end(), "..") == path.end();
}

void add_index(const fs::path& path, SafetensorsContents& contents) {
    const Check check(path.native());
    const Json index = read_json_object(path);
    const auto* weight_map = index.find_as<Json::Object>("weight_map");
    check.that<FileError>(weight_map != nullptr, "not a safetensors index: it has no object 'weight_map'");

    std::map<std::string, std::set<std::string>> names_by_file;
    for (const auto& [name, value] : *weight_map) {
        const auto* file = value.as<std::string>();
        check.that<FileError>(file != nullptr, "the file of tensor '{}' is not a string", name);
        check.that<FileError>(stays_in_folder(*file), "'{}' is not a file within the index's folder", *file);
        names_by_file[*file].insert(name);
    }
    for (const auto& [file, names] : names_by_file) {
        const fs::path shard = path.parent_path() / file;
        std::error_code error;
        check.that<FileError>(fs::status(shard, error).type() != fs::file_type::not_found,
                              "the shard '{}' is missing: an incomplete download?", file);
        add_file(shard, contents, &names);
        for (const std::string& name : names) {
            check.that<FileError>(contents.entries.contains(name),
                                  "'{}' lacks the tensor '{}' that is listed for it", file, name);
        }
    }
}

// Sorted. Hidden files are left out: macOS leaves a "._" file beside each one that it copies.
std::vector<std::string> list_folder(const fs::path& folder, const Check& check) {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
        if (std::string name = entry->path().filename(); !name.starts_with('.')) {
            names.push_back(std::move(name));
        }
    }
    check.that<FileError>(!error, "cannot list the folder: {}", error.message());
    std::ranges::sort(names);
    return names;
}

std::vector<std::string> ending_in(std::string_view suffix, std::vector<std::string> names) {
    std::erase_if(names, [suffix](const std::string& name) { return !name.ends_with(suffix); });
    return names;
}

// Without an index, only a name such as "model-00001-of-00003.safetensors" tells that there are others.
void check_siblings(const std::string& name, const std::vector<std::string>& names, const Check& check) {
    const std::size_t of = name.rfind("-of-");
    if (of == std::string::npos) {
        return;
    }
    const std::string head = name.substr(0, of);
    const std::string tail = name.substr(of);
    const std::string stem = head.substr(0, head.find_last_not_of("0123456789") + 1);
    int count = 0;
    std::from_chars(tail.data() + std::strlen("-of-"), tail.data() + tail.size(), count);
    const auto is_sibling = [&](const std::string& other) {
        return other.starts_with(stem) && other.ends_with(tail);
    };
    // Some models count from 0, so any full set passes.
    if (stem == head || std::ranges::count_if(names, is_sibling) >= count) {
        return;
    }
    for (int number = 1; number <= count; ++number) {
        const std::string sibling = fmt::format("{}{:0{}}{}", stem, number, head.size() - stem.size(), tail);
        check.that<FileError>(std::ranges::binary_search(names, sibling),
                              "the shard '{}' is missing: an incomplete download?", sibling);
    }
}

[[noreturn]] void refuse_folder(const std::vector<std::string>& names, const Check& check) {
    for (const std::string& name : names) {
        check.that<FileError>(!name.ends_with(".bin") && !name.ends_with(".pt") && !name.ends_with(".pth"),
                              "no safetensors file here, only a pickle ('{}'): convert it to safetensors",
                              name);
        check.that<FileError>(!name.ends_with(".gguf"), "no safetensors file here, only GGUF ('{}')", name);
    }
    check.fail<FileError>("no safetensors file in this folder");
}

void add_folder(const fs::path& folder, SafetensorsContents& contents) {
    const Check check(folder.native());
    const std::vector<std::string> names = list_folder(folder, check);
    const std::vector<std::string> indexes = ending_in(".safetensors.index.json", names);
    const std::vector<std::string> files = ending_in(".safetensors", names);

    // The first two choices are Hugging Face's own, in its order.
    if (std::ranges::binary_search(files, "model.safetensors")) {
        add_file(folder / "model.safetensors", contents);
    } else if (std::ranges::binary_search(indexes, "model.safetensors.index.json")) {
        add_index(folder / "model.safetensors.index.json", contents);
    } else if (!indexes.empty()) {
        check.that<FileError>(indexes.size() == 1, "both '{}' and '{}' are indexes: name one",
                              indexes.front(), indexes.back());
        add_index(folder / indexes.front(), contents);
    } else if (!files.empty()) {
        for (const std::string& name : files) {
            check_siblings(name, files, check);
            add_file(folder / name, contents);
        }
    } else {
        refuse_folder(names, check);
    }
}

}  // namespace

SafetensorsContents open_safetensors(const fs::path& path) {
    SafetensorsContents contents{.path = path};
    if (std::error_code error; fs::is_directory(path, error)) {
        add_folder(path, contents);
    } else if (path.extension() == ".json") {
        add_index(path, contents);
    } else {
        add_file(path, contents);
    }
    return contents;
}

}  // namespace weft::detail

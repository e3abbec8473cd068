#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace llama {

using Ids = std::vector<std::int64_t>;

/// All of a file or a pipe. Throws weft::FileError.
std::string read_text(const std::string& path);

/// One list of ids between white space, commas or semicolons, and perhaps in brackets: "5 17" or "[5, 17]".
/// Or several, each in square brackets: "[[5, 17], [6]]". None is empty. Throws weft::FileError, naming
/// `path`.
std::vector<Ids> parse_ids(const std::string& text, const std::string& path, std::int64_t vocabulary_size);

/// The number of ids in the longest list.
std::int64_t longest_of(const std::vector<Ids>& lists);

}  // namespace llama

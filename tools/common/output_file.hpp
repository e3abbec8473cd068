#pragma once

// Checks of a file that a tool is to write. The write would fail too, but only after all the work.

#include <filesystem>
#include <string_view>

namespace weft::tools {

/// Throws FileError unless a regular file can be put at `path`. `flag` is for the message.
void require_writable(std::string_view flag, const std::filesystem::path& path);

/// Whether both lead to one file, which need not exist yet.
bool is_same_file(const std::filesystem::path& first, const std::filesystem::path& second);

}  // namespace weft::tools

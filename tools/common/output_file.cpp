#include "common/output_file.hpp"

#include <cerrno>
#include <system_error>

#include <fmt/format.h>
#include <unistd.h>

#include <weft/error.hpp>

namespace weft::tools {
namespace {

namespace fs = std::filesystem;

fs::path resolved(const fs::path& path) {
    std::error_code error;
    return fs::weakly_canonical(fs::absolute(path, error), error);
}

}  // namespace

void require_writable(std::string_view flag, const fs::path& path) {
    const auto refusal = [&](const std::string& cause) {
        return FileError(fmt::format("{}: cannot write {}: {}", flag, path.native(), cause));
    };
    std::error_code error;
    const fs::file_status old = fs::status(path, error);
    if (!fs::status_known(old)) {
        throw refusal(error.message());
    }
    if (fs::exists(old) && !fs::is_regular_file(old)) {
        throw refusal("it exists and is not a regular file");
    }
    // The new file is made beside the one that it replaces, which may be at the end of a link.
    fs::path target = path;
    while (fs::is_symlink(target, error)) {  // A loop has no known status.
        target = target.parent_path() / fs::read_symlink(target);
    }
    const fs::path folder = target.parent_path();
    if (!fs::is_directory(folder / ".", error)) {
        throw refusal("there is no folder " + folder.native());
    }
    if (access((folder / ".").c_str(), W_OK) != 0) {
        throw refusal(std::generic_category().message(errno));
    }
}

bool is_same_file(const fs::path& first, const fs::path& second) {
    std::error_code error;
    return fs::equivalent(first, second, error) ||
           (!resolved(first).empty() && resolved(first) == resolved(second));
}

}  // namespace weft::tools

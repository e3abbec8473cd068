#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include <weft/shape.hpp>

#include "check.hpp"
#include "files/descriptor.hpp"

namespace weft::detail {

/// A regular file, open for reads at any offset from any thread. It is not mapped, so a file that shrinks
/// gives a FileError and no signal.
class InputFile {
public:
    /// Also refuses, by name, what a failed download leaves in a file's place.
    explicit InputFile(std::filesystem::path path);

    const std::filesystem::path& path() const { return path_; }
    std::int64_t size() const { return size_; }
    /// Its messages start with the path. It borrows from this object.
    Check check() const { return Check(path_.native()); }

    void read(Range bytes, void* destination) const;
    std::string read_text(Range bytes) const;
    /// The first bytes, enough to tell the kind of file by.
    std::string opening() const;

private:
    void refuse_placeholders() const;

    std::filesystem::path path_;
    Descriptor descriptor_;
    std::int64_t size_ = 0;
};

}  // namespace weft::detail

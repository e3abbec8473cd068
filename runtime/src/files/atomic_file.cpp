#include "files/atomic_file.hpp"

#include <cstdio>

#include <fcntl.h>
#include <sys/stat.h>

#include "check.hpp"

namespace weft::detail {

namespace fs = std::filesystem;

namespace {

/// Where a chain of symbolic links ends, whether or not a file is there yet.
fs::path follow_links(fs::path path, const Check& check) {
    constexpr int most_links = 40;  // As Linux allows.
    std::error_code error;
    for (int links = 0; fs::is_symlink(path, error); ++links) {
        check.that<FileError>(links < most_links, "cannot write: its symbolic links form a loop");
        path = path.parent_path() / fs::read_symlink(path, error);
        check.that<FileError>(!error, "cannot write: {}", error.message());
    }
    return path;
}

}  // namespace

AtomicFile::AtomicFile(const fs::path& path) {
    const Check check(path.native());
    std::error_code error;
    const fs::file_status old = fs::status(path, error);
    // Renaming over a device such as /dev/null would destroy it.
    check.that<FileError>(!fs::exists(old) || fs::is_regular_file(old),
                          "cannot write: it exists and is not a regular file");
    path_ = follow_links(path, check);

    for (int attempt = 0; !descriptor_; ++attempt) {
        temporary_ = path_.parent_path() / fmt::format(".weft-{}-{}.tmp", ::getpid(), attempt);
        const int number = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (number < 0 && errno != EEXIST) {
            fail_from_errno();
        }
        descriptor_ = Descriptor(number);
    }
    if (fs::exists(old)) {
        fs::permissions(temporary_, old.permissions(), error);  // Some file systems have none to set.
    }
}

AtomicFile::~AtomicFile() {
    if (!temporary_.empty()) {
        ::unlink(temporary_.c_str());
    }
}

void AtomicFile::append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
        const auto count = ::write(descriptor_.number(), bytes.data(), bytes.size());
        if (count >= 0) {
            bytes = bytes.subspan(static_cast<std::size_t>(count));
        } else if (errno != EINTR) {
            fail_from_errno();
        }
    }
}

void AtomicFile::commit() {
    if (::fsync(descriptor_.number()) != 0 || std::rename(temporary_.c_str(), path_.c_str()) != 0) {
        fail_from_errno();
    }
    temporary_.clear();

    // Makes the rename last through a power cut. The file is in place, so a failure here is not one of the
    // write.
    const fs::path folder_path = path_.parent_path() / ".";
    if (const Descriptor folder{::open(folder_path.c_str(), O_RDONLY | O_CLOEXEC)}) {
        ::fsync(folder.number());
    }
}

void AtomicFile::fail_from_errno() const {
    Check(path_.native()).fail<FileError>("cannot write: {}", last_system_error());
}

}  // namespace weft::detail

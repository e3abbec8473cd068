#include "common/trace_flag.hpp"

#include <filesystem>

#include <fmt/core.h>
#include <unistd.h>

#include <weft/error.hpp>

namespace weft::tools {
namespace {

namespace fs = std::filesystem;

fs::path resolved(const std::string& path) {
    std::error_code error;
    return fs::weakly_canonical(fs::absolute(path, error), error);
}

bool is_writable(const fs::path& path) {
    std::error_code error;
    return path.has_filename() && (!fs::exists(path, error) || fs::is_regular_file(path, error)) &&
           access((path.parent_path() / ".").c_str(), W_OK) == 0;
}

}  // namespace

void TraceFlag::declare(Flags& flags) {
    flags.text("--trace", path_, "FILE", "Where rank 0 writes a timeline of all ranks, for Perfetto");
}

void TraceFlag::refuse_overwriting(const std::string& flag, const std::string& file) const {
    if (path_ && !file.empty() && resolved(*path_) == resolved(file)) {
        throw InvalidArgument(fmt::format("--trace and {} both name {}", flag, file));
    }
}

std::optional<Trace> TraceFlag::start(const Job& job) const {
    if (!path_) {
        return std::nullopt;
    }
    if (job.is_root() && !is_writable(*path_)) {
        throw FileError(fmt::format("--trace: cannot write {}", *path_));
    }
    job.rendezvous();
    return Trace(job.world());
}

void TraceFlag::finish(std::optional<Trace> trace, const Job& job) const {
    if (trace) {
        trace->write(path_.value());
        job.rendezvous();
    }
}

}  // namespace weft::tools

#include "common/trace_flag.hpp"

#include <fmt/format.h>

#include <weft/error.hpp>

#include "common/output_file.hpp"

namespace weft::tools {

void TraceFlag::declare(Flags& flags) {
    flags.text("--trace", path_, "FILE", "Where rank 0 writes a timeline of all ranks, for Perfetto");
}

void TraceFlag::refuse_overwriting(const std::string& flag, const std::string& file) const {
    if (path_ && !file.empty() && is_same_file(*path_, file)) {
        throw InvalidArgument(fmt::format("--trace and {} both name {}", flag, file));
    }
}

std::optional<Trace> TraceFlag::start(const Job& job) const {
    if (!path_) {
        return std::nullopt;
    }
    if (job.is_root()) {
        require_writable("--trace", *path_);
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

#pragma once

#include <optional>
#include <string>

#include <weft/trace.hpp>

#include "common/tool.hpp"

namespace weft::tools {

/// --trace FILE. Without the flag, nothing here has any effect.
class TraceFlag {
public:
    void declare(Flags& flags);
    bool is_given() const { return path_.has_value(); }
    /// Throws InvalidArgument if the trace would replace the file that another flag names.
    void refuse_overwriting(const std::string& flag, const std::string& file) const;

    /// Collective. Throws FileError at once if the file has no place to go.
    std::optional<Trace> start(const Job& job) const;
    /// Collective. Writes the file.
    void finish(std::optional<Trace> trace, const Job& job) const;

private:
    std::optional<std::string> path_;
};

}  // namespace weft::tools

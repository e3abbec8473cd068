#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <weft/trace.hpp>

#include "files/json.hpp"
#include "support/scratch_folder.hpp"

namespace weft::test {

struct TracedSpan {
    std::int64_t rank = 0;
    std::int64_t stream = 0;
    double begin_us = 0;
    double end_us = 0;
};

/// What a trace writes. Only its group's rank 0 finds anything in it.
class TraceFile {
public:
    explicit TraceFile(Trace& trace) {
        trace.write(folder_ / "trace.json");
        if (!folder_.names().empty()) {
            events_ =
                *detail::read_json_object(folder_ / "trace.json").find_as<detail::Json::Array>("traceEvents");
        }
    }

    std::string text() const { return folder_.read("trace.json"); }

    /// Rank by rank, in the order in which they began.
    std::vector<TracedSpan> spans(std::string_view name) const {
        std::vector<TracedSpan> found;
        for (const detail::Json& event : events_) {
            if (*event.find_as<std::string>("name") == name) {
                const double begin = *event.find_as<double>("ts");
                found.push_back({*event.find_as<std::int64_t>("pid"), *event.find_as<std::int64_t>("tid"),
                                 begin, begin + *event.find_as<double>("dur")});
            }
        }
        return found;
    }

private:
    ScratchFolder folder_;
    detail::Json::Array events_;
};

}  // namespace weft::test

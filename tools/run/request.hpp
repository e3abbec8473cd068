#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include <fmt/format.h>

#include <weft/activation.hpp>
#include <weft/error.hpp>
#include <weft/moe.hpp>

#include "common/output_file.hpp"
#include "common/trace_flag.hpp"

namespace weft::tools {

/// Refuses the request as bad input unless `holds`.
template <class... Args>
void require(bool holds, fmt::format_string<Args...> cause, Args&&... args) {
    if (!holds) {
        throw InvalidArgument(fmt::format(cause, std::forward<Args>(args)...));
    }
}

/// weft-run's command line. docs/tools.md explains it.
struct Request {
    std::string in{};
    std::string out{};
    std::optional<DType> dtype{};
    std::optional<Activation> activation{};
    bool sequence_parallel = true;
    Overlap overlap = Overlap::automatic;
    PartialSums partial_sums = PartialSums::same;
    bool invariant = false;
    int recompute = 0;
    std::int64_t multiple_of = 1;
    ExpertSplit split = ExpertSplit::experts;
    int micro_batches = 2;
    std::optional<std::string> model{};
    std::optional<int> layer{};
    bool weight_only = false;
    std::optional<double> epsilon{};
    std::optional<int> iterations{};
    std::optional<std::int64_t> clusters{};
    std::optional<std::uint64_t> seed{};
    TraceFlag trace{};

    /// Refuses an --out or a --trace that would replace a file which is read through `flag`.
    void refuse_overwriting(const std::string& flag, const std::filesystem::path& input) const {
        refuse_replacing("--out", out, input);
        trace.refuse_overwriting(flag, input);
    }
};

}  // namespace weft::tools

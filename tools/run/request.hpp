#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include <fmt/core.h>

#include <weft/activation.hpp>
#include <weft/error.hpp>
#include <weft/pipeline.hpp>

namespace weft::tools {

/// weft-run's command line. docs/tools.md explains it.
struct Request {
    std::string in{};
    std::string out{};
    std::optional<DType> dtype{};
    std::optional<Activation> activation{};
    bool sequence_parallel = true;
    Overlap overlap = Overlap::automatic;
    int recompute = 0;
    std::int64_t multiple_of = 1;
    int micro_batches = 2;
    std::optional<std::string> model{};
    std::optional<int> layer{};
    std::optional<double> epsilon{};
    std::optional<int> iterations{};
    std::optional<std::int64_t> clusters{};
    std::optional<std::uint64_t> seed{};
};

/// Refuses the request as bad input unless `holds`.
template <class... Args>
void require(bool holds, fmt::format_string<Args...> cause, Args&&... args) {
    if (!holds) {
        throw InvalidArgument(fmt::format(cause, std::forward<Args>(args)...));
    }
}

}  // namespace weft::tools

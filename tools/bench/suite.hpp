#pragma once

#include <string>
#include <vector>

#include "contest.hpp"

namespace weft::bench {

/// To add a suite, write a function that returns one, and list it in main.cpp.
struct Suite {
    std::string name{};
    std::vector<std::string> flags{};  ///< Those that apply to it, besides the ones that apply to all.
    std::vector<std::string> variants{};
    /// The contests that the command line asks for. Throws InvalidArgument for a bad one, and starts no work.
    std::vector<Entry> (*entries)(const Settings&) = nullptr;
};

Suite mlp_suite();
Suite gemm_suite();
Suite tiled_suite();

}  // namespace weft::bench

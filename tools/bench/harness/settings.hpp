#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <weft/moe.hpp>

#include "common/flags.hpp"

namespace weft::bench {

/// How the operands of a linear layer's three products lie in memory, for a weight stored [out, in].
enum class OperandLayout : std::uint8_t {
    forward,  ///< a row-major, b column-major.
    dx,       ///< Both row-major.
    dw,       ///< a column-major, b row-major.
};

std::string_view to_string(OperandLayout layout);

/// The flags of the collectives, which are those of nccl-tests.
struct Sweep {
    std::string least_bytes = "32M";
    std::string most_bytes = "32M";
    int factor = 2;
    int iterations = 20;
    int warm_up = 5;
    ReduceOp op = ReduceOp::sum;
    int root = 0;

    void declare(tools::Flags& flags);
    std::string op_name() const;
};

/// The command line. Lists stay as they were typed, with commas.
struct Settings {
    std::string presets{};
    std::string tokens{};
    std::string width{};
    std::string hidden{};
    DType dtype = DType::bf16;
    std::optional<Activation> activation{};
    std::optional<bool> bias{};
    std::string weights = "same";  ///< A name that weight_format() knows.
    int recompute = 0;
    std::optional<int> experts{};
    std::optional<int> top_k{};
    ExpertSplit split = ExpertSplit::experts;
    int blocks = 4;
    int micro_batches = 2;
    bool forward_only = false;
    bool invariant = false;
    Overlap overlap = Overlap::automatic;
    std::optional<std::string> epilogues{};
    std::optional<OperandLayout> layout{};
    Sweep sweep{};

    std::string variants{};
    double seconds = 1.2;
    std::optional<int> rounds{};
    std::optional<bool> graph{};
    bool host_link = false;
    bool local_link = false;
    std::optional<int> busy_sms{};
    std::string json{};
    int world_size = 1;  ///< The launcher's, so that a suite can refuse a job before any work.

    void declare(tools::Flags& flags);
    /// Whether a shape is given. Throws InvalidArgument if it is incomplete, or comes with a preset.
    bool has_shape() const;
};

std::vector<std::string> split_list(const std::string& list);
/// Whole numbers from 1 up. `flag` is for the message.
std::vector<std::int64_t> parse_sizes(std::string_view flag, const std::string& list);
std::int64_t parse_size(std::string_view flag, const std::string& word);

/// The place of `word` among `known`. Throws InvalidArgument, listing them, if it has none.
std::size_t index_of(std::string_view flag, const std::string& word, const std::vector<std::string>& known);

template <class Named>
std::vector<std::string> names_of(const std::vector<Named>& entries) {
    std::vector<std::string> names(entries.size());
    std::ranges::transform(entries, names.begin(), &Named::name);
    return names;
}

/// The entries that `list` names, in its order; or all of them if it is empty.
template <class Named>
std::vector<Named> select(std::string_view flag, const std::string& list, const std::vector<Named>& known) {
    std::vector<Named> chosen;
    for (const std::string& word : split_list(list)) {
        chosen.push_back(known[index_of(flag, word, names_of(known))]);
    }
    return list.empty() ? known : chosen;
}

}  // namespace weft::bench

#include "bench/harness/settings.hpp"

#include <charconv>

#include <fmt/ranges.h>

#include <weft/error.hpp>

namespace weft::bench {
namespace {

tools::Choices<ReduceOp> reduce_ops() {
    using enum ReduceOp;
    return {{"sum", sum}, {"prod", product}, {"min", min}, {"max", max}, {"avg", mean}};
}

}  // namespace

std::string_view to_string(OperandLayout layout) {
    return layout == OperandLayout::forward ? "forward" : layout == OperandLayout::dx ? "dx" : "dw";
}

void Sweep::declare(tools::Flags& flags) {
    flags.text("-b,--minbytes", least_bytes, "SIZE",
               "collectives: the first size, such as 8 or 64K (default: 32M)");
    flags.text("-e,--maxbytes", most_bytes, "SIZE", "collectives: the largest size (default: 32M)");
    flags.integer("-f,--stepfactor", factor, "collectives: from one size to the next (default: 2)", 2);
    flags.integer("-n,--iters", iterations, "collectives: calls per sample (default: 20)", 1);
    flags.integer("-w,--warmup_iters", warm_up, "collectives: calls before timing (default: 5)");
    flags.choice("-o,--op", op, reduce_ops(), "collectives: the reduction (default: sum)");
    flags.integer("-r,--root", root, "collectives: the root rank (default: 0)");
}

std::string Sweep::op_name() const {
    return tools::word_for(op, reduce_ops());
}

void Settings::declare(tools::Flags& flags) {
    flags.text("--preset", presets, "NAME,...", "Shapes by name (default: all of the suite's)");
    flags.text("--tokens", tokens, "M",
               "Rows, over all ranks. A list for mlp, moe, domino, tiled, ag-gemm and gemm-rs");
    flags.text("--width", width, "K", "The model's width, or the inner size of a product");
    flags.text("--hidden", hidden, "N", "Hidden features per rank, or the columns of a product");
    flags.choice("--dtype", dtype, tools::compute_types(), "The working type (default: bf16)");
    flags.choice("--activation", activation, tools::activations(), "Default: the preset's, or gelu-tanh");
    flags.choice("--bias", bias, tools::on_or_off(), "Default: on, unless the activation is gated");
    tools::Choices<std::string> formats;
    for (const char* name : {"same", "fp8-tensor", "fp8-channel", "fp8-block", "int4", "mxfp4"}) {
        formats.emplace_back(name, name);
    }
    flags.choice("--weights", weights, formats, "Quantises the weights, and times inference (default: same)");
    flags.choice("--recompute", recompute, tools::Choices<int>{{"0", 0}, {"1", 1}, {"2", 2}},
                 "mlp, moe: the checkpoint level (default: 0)");
    flags.integer("--experts", experts, "moe: how many, over all ranks (default: 8)", 1);
    flags.integer("--top-k", top_k, "moe: the experts of each token (default: 2)", 1);
    flags.choice("--split", split, tools::expert_splits(),
                 "moe: how ranks divide the weights (default: experts)");
    flags.integer("--blocks", blocks, "domino: the depth of the stack (default: 4)", 1);
    flags.integer("--micro-batches", micro_batches, "domino: the parts of the batch (default: 2)", 1);
    flags.toggle("--forward-only", forward_only, "mlp, moe: time inference");
    flags.toggle("--invariant", invariant,
                 "mlp, moe, gemm: also time with the same bits at any batch size and rank count");
    flags.choice("--overlap", overlap, tools::overlaps(),
                 "mlp, moe, domino: how communication overlaps (default: auto)");
    flags.text("--epilogue", epilogues, "NAME,...",
               "gemm: plain (default), bias, residual, accumulate, row-sums, activation, activation-saved, "
               "gradient");
    flags.choice("--layout", layout,
                 tools::named({OperandLayout::forward, OperandLayout::dx, OperandLayout::dw}),
                 "gemm, tiled: operands as in this product of a linear layer");
    sweep.declare(flags);
    flags.text("--variants", variants, "NAME,...", "Time only these (default: all)");
    flags.positive("--seconds", seconds, "Time to spend on each shape (default: 1.2)");
    flags.integer("--rounds", rounds, "Samples per variant, in place of --seconds", 1);
    flags.choice("--graph", graph, tools::on_or_off(),
                 "Replay CUDA graphs (default: at one rank, and for small-all-reduce and norm)");
    flags.toggle("--host-link", host_link, "Synthetic: be one rank of 8, whose peers are in host memory");
    flags.toggle("--local-link", local_link, "mlp: as --host-link, but the peers are in the device's memory");
    flags.integer("--busy-sms", busy_sms, "mlp, gemm: also time beside a kernel that holds so many SMs", 1);
    flags.text("--json", json, "FILE", "Also write the results to this file");
}

bool Settings::has_shape() const {
    if (tokens.empty() && width.empty() && hidden.empty()) {
        return false;
    }
    if (!presets.empty()) {
        throw InvalidArgument("give either --preset or --tokens, --width and --hidden, not both");
    }
    if (tokens.empty() || width.empty() || hidden.empty()) {
        throw InvalidArgument("a shape needs all of --tokens, --width and --hidden");
    }
    return true;
}

std::vector<std::string> split_list(const std::string& list) {
    std::vector<std::string> words;
    for (std::size_t begin = 0; !list.empty() && begin <= list.size();) {
        const std::size_t end = std::min(list.find(',', begin), list.size());
        words.push_back(list.substr(begin, end - begin));
        begin = end + 1;
    }
    return words;
}

std::int64_t parse_size(std::string_view flag, const std::string& word) {
    constexpr std::int64_t largest = 1 << 24;  // Sums of sizes must fit the int that BLAS takes.
    std::int64_t size = 0;
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data(), end, size).ptr != end || size < 1 || size > largest) {
        throw InvalidArgument(
            fmt::format("{} must be a whole number from 1 to {}, not '{}'", flag, largest, word));
    }
    return size;
}

std::vector<std::int64_t> parse_sizes(std::string_view flag, const std::string& list) {
    std::vector<std::int64_t> sizes;
    for (const std::string& word : split_list(list)) {
        sizes.push_back(parse_size(flag, word));
    }
    return sizes;
}

std::size_t index_of(std::string_view flag, const std::string& word, const std::vector<std::string>& known) {
    const auto found = std::ranges::find(known, word);
    if (found == known.end()) {
        throw InvalidArgument(
            fmt::format("{} must be among {}, not '{}'", flag, fmt::join(known, ", "), word));
    }
    return static_cast<std::size_t>(found - known.begin());
}

}  // namespace weft::bench

#include "pipeline/pipelines.hpp"

namespace weft::detail {

Overlap choose_overlap(Overlap requested, const Tokens& tokens, std::int64_t row_bytes) {
    // Below these, a chunk's GEMM leaves most of a GPU idle, or a transfer is mostly latency.
    constexpr std::int64_t least_rows = 512;
    constexpr std::int64_t least_bytes = std::int64_t{1} << 20;

    if (tokens.group().size() == 1) {
        return Overlap::off;
    }
    if (requested != Overlap::automatic) {
        return requested;
    }
    const std::int64_t rows = tokens.total() / tokens.group().size();
    return rows >= least_rows && rows * row_bytes >= least_bytes ? Overlap::ring : Overlap::off;
}

void BasicPipeline::step_through_ranks(const Tokens& tokens, int first, int stride) {
    steps_.clear();
    for (int step = 0; step < tokens.group().size(); ++step) {
        steps_.push_back(tokens.partition().range(tokens.neighbour(first + step * stride)));
    }
}

}  // namespace weft::detail

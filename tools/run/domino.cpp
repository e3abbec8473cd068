#include <weft/domino.hpp>

#include "run/mlp.hpp"

namespace weft::tools {
namespace {

std::string prefix_of(std::size_t block) {
    return std::to_string(block) + ".";
}

}  // namespace

void run_domino(const Run& run) {
    const LayerRun step(run, {"dy"});
    std::vector<ParallelMlp> mlps;
    do {
        const std::string prefix = prefix_of(mlps.size());
        const std::int64_t out = mlps.emplace_back(read_mlp(run, step, prefix)).options().out_features;
        require(out == step.in_features(),
                "{}: tensor '{}w2' has {} rows, but the residual 'x' has {} features", run.request.in, prefix,
                out, step.in_features());
    } while (run.inputs.has(prefix_of(mlps.size()) + "w1"));

    const Shard whole = step.all_tokens(step.in_features());
    const Tensor x = step.read("x", whole);
    const Tensor dy = step.backward() ? step.read("dy", whole) : Tensor();
    step.finish_reading(
        "domino reads x, dy, and L.w1, L.b1, L.wg, L.bg, L.w2 and L.b2 for L = 0, 1 and so on");

    std::vector<DominoBlock> blocks;
    blocks.reserve(mlps.size());
    for (ParallelMlp& mlp : mlps) {
        blocks.push_back({.mlp = &mlp});
    }
    Domino stack(blocks, {.micro_batches = run.request.micro_batches});
    const ForwardOptions options = step.forward_options();
    const Tensor y = step.make(whole);
    Saved saved = stack.forward(x, y, run.stream, {.inference = options.inference, .policy = options.policy});
    step.gather("y", y, whole);
    if (step.backward()) {
        const Tensor dx = step.make(whole);
        stack.backward(std::move(saved), dy, dx, run.stream);
        step.gather("dx", dx, whole);
        for (std::size_t block = 0; block < mlps.size(); ++block) {
            step.gather_gradients(mlps[block], mlp_names(prefix_of(block)));
        }
    }
}

}  // namespace weft::tools

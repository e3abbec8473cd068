#include "ops/layers/experts/moe_trial.hpp"
#include "support/cuda/graph.hpp"
#include "support/environment.hpp"

namespace weft::test {
namespace {

TEST_CASE("A mixture of experts replays on new routing", "[moe][gpu]") {
    Stream stream = device().make_stream();
    for (const Overlap overlap : {Overlap::off, Overlap::ring, Overlap::peer}) {
        for (const Given given : {Given::nothing, Given::ids_and_weights}) {
            MoeCase c{.layer = qwen2_like(), .tokens = 300, .forward = {.overlap = overlap}, .given = given};
            c.layer.routing = {.experts = 10, .top_k = 2};
            if (given ==
                Given::nothing) {  // Without a shared expert, peers get only the tokens that they need.
                c.layer.shared_hidden_features = 0;
                c.layer.shared_router = false;
            }
            c.layer.dtype = DType::bf16;
            MoeTrial trial(c, stream);
            trial.step();  // Connects the ranks.
            stream.synchronize();

            const Graph graph(stream, [&] { trial.step(); });
            for (const std::uint64_t seed : {1, 2}) {
                trial.refill(seed);
                graph.replay();
                trial.check();
            }
        }
    }
}

}  // namespace
}  // namespace weft::test

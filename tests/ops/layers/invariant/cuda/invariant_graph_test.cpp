#include <weft/linear_cross_entropy.hpp>
#include <weft/mlp.hpp>

#include "ops/layers/invariant/batches.hpp"
#include "support/cuda/graph.hpp"

namespace weft::test {
namespace {

TEST_CASE("an invariant forward keeps its bits in a graph", "[invariant][gpu]") {
    need_invariance();
    for_random_cases(2, [](RandomCase& random) {
        constexpr std::int64_t width = 256;
        const DType dtype = invariant_type(random);
        const Matrix x = random_matrix(pool_size(), width, dtype, random.seed());
        const Matrix targets = random_integers(pool_size(), 1, 0, 1023, random.seed());
        const auto model = [&](const Batch& batch) {
            Stream& stream = batch.stream;
            ParallelMlp mlp(batch.group, {.in_features = width,
                                          .hidden_features = 1408,
                                          .activation = Activation::swiglu,
                                          .dtype = dtype,
                                          .parameters = sliced_parameters(1)});
            ColumnParallelLinear head(batch.group, {.in_features = width,
                                                    .out_features = {1024},
                                                    .dtype = dtype,
                                                    .parameters = sliced_parameters(2)});
            const Tensor input = batch.upload_own(Matrix(pool_size(), width), dtype);
            const Tensor ids = upload_vector(batch.all_of(targets).transposed(), DType::i32, stream);
            const Tensor y = batch.make_own(width, dtype);
            const Tensor losses({batch.size()}, DType::f32, stream);
            ForwardOptions options = batch.options;
            options.inference = true;
            const auto step = [&] {
                mlp.forward(input, y, stream, options);
                linear_cross_entropy(head, y, ids, {}, losses, {}, stream,
                                     {.sequence_parallel = options.sequence_parallel,
                                      .token_partition = options.token_partition,
                                      .overlap = options.overlap,
                                      .policy = options.policy});
            };
            step();  // On zeros, to connect the ranks.
            assign(input, batch.all_of(x).rows(batch.own()), stream);
            if (batch.size() == pool_size()) {
                step();
            } else {
                const Graph graph(stream, step);
                graph.replay();
                stream.synchronize();
            }
            return std::vector{batch.own_result(y), batch.whole_result(losses)};
        };
        check_invariant(random, model, tolerance(dtype, 8));
    });
}

}  // namespace
}  // namespace weft::test

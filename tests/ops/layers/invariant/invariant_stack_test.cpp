#include <weft/linear_cross_entropy.hpp>
#include <weft/mlp.hpp>
#include <weft/sampling.hpp>

#include "ops/layers/invariant/batches.hpp"

namespace weft::test {
namespace {

/// An embedding, two blocks of a norm and an MLP, a last norm, and an output layer.
class LanguageModel {
public:
    static constexpr std::int64_t vocabulary = 1000;
    static constexpr std::int64_t width = 64;
    static constexpr DType dtype = DType::bf16;

    explicit LanguageModel(const Group& group)
        : embedding_(group, {.vocabulary_size = vocabulary, .features = width, .dtype = dtype}),
          head_(group,
                {.in_features = width, .out_features = {vocabulary}, .dtype = dtype, .multiple_of = 8}),
          norm_(random_norm(group, width, NormKind::rms, dtype)) {
        for (const std::uint64_t seed : {1, 2}) {
            mlps_.emplace_back(group, MlpOptions{.in_features = width,
                                                 .hidden_features = 1376,
                                                 .activation = Activation::swiglu,
                                                 .dtype = dtype,
                                                 .parameters = {.seed = seed, .whole_slices = true}});
        }
    }

    /// Samples the successor of a batch's one token, and returns a column of its id and its log-probability.
    Matrix decode(const Batch& batch, const Matrix& ids) {
        Stream& stream = batch.stream;
        const Tensor logits({batch.size(), head_.features().size()}, dtype, stream);
        head_.forward(hidden_states(batch, ids), logits, stream, batch.options);
        const Tensor scores({batch.size()}, DType::f32, stream);
        const Tensor next({batch.size()}, DType::i64, stream);
        sample(batch.group, head_.partition(), logits, batch_of(batch, ids), next, stream,
               {.log_probabilities = scores});
        Matrix both(2, 1);
        both(0, 0) = download(next, stream)(0, 0);
        both(1, 0) = download(scores, stream)(0, 0);
        return both;
    }

    /// Minus the losses of a training step, as one row.
    Matrix train(const Batch& batch, const Matrix& ids, const Matrix& targets) {
        Stream& stream = batch.stream;
        const Tensor losses({batch.size()}, DType::f32, stream);
        linear_cross_entropy(
            head_, hidden_states(batch, ids), batch_of(batch, targets),
            upload_vector(Matrix(1, 1, 1), DType::f32, stream), losses, batch.make_own(width, dtype), stream,
            {.token_partition = batch.options.token_partition, .policy = batch.options.policy});
        return scaled(download(losses, stream), -1);
    }

private:
    static Tensor batch_of(const Batch& batch, const Matrix& ids) {
        return upload_vector(batch.all_of(ids).transposed(), DType::i64, batch.stream);
    }

    /// Training fuses each norm into the layer before it, and inference runs it apart.
    Tensor hidden_states(const Batch& batch, const Matrix& ids) {
        Stream& stream = batch.stream;
        Tensor sum;
        Tensor normed;
        const auto add = [&](auto& layer, const TensorView& input) {
            Tensor next_sum = batch.make_own(width, dtype);
            Tensor next_normed = batch.make_own(width, dtype);
            ForwardOptions options = batch.options;
            options.residual = static_cast<const TensorView&>(sum);
            if (!options.inference) {
                options.norm = norm_.into(next_normed);
            }
            layer.forward(input, next_sum, stream, options);
            if (options.inference) {
                norm_.forward(next_sum, next_normed, stream, {.sequence_parallel = false, .inference = true});
            }
            sum = std::move(next_sum);
            normed = std::move(next_normed);
        };
        add(embedding_, batch_of(batch, ids));
        for (ParallelMlp& mlp : mlps_) {
            add(mlp, normed);
        }
        return normed;
    }

    ParallelEmbedding embedding_;
    ColumnParallelLinear head_;
    Norm norm_;
    std::vector<ParallelMlp> mlps_;
};

TEST_CASE("a token decoded alone on 3 ranks has the log-probability that it has in training on 8",
          "[invariant]") {
    need_invariance();
    Stream stream = device().make_stream();
    // In a smaller world, all of it trains, and about half of it decodes.
    const int decoders = std::min(3, (world().size() + 1) / 2);
    const Group few = world().split(world().rank() < decoders ? 0 : 1);
    LanguageModel decoder(few);
    LanguageModel trainer(world());
    const Matrix ids = random_integers(pool_size(), 1, 0, LanguageModel::vocabulary - 1, 1);
    constexpr std::int64_t decoded = 6;

    for (const bool invariant : {true, false}) {
        Matrix targets = ids;
        Matrix expected(1, decoded);
        for (std::int64_t token = 0; token < decoded; ++token) {
            const ForwardOptions options{
                .sequence_parallel = false, .inference = true, .policy = {.invariant = invariant}};
            const Tensor step =
                upload(decoder.decode({few, stream, {token}, options}, ids), DType::f32, stream);
            world().broadcast(step, 0, stream);
            const Matrix drawn = download(step, stream);
            targets(token, 0) = drawn(0, 0);
            expected(0, token) = drawn(1, 0);
        }
        Batch batch = whole_pool(stream, invariant);
        batch.group = world();
        batch.options.token_partition = Partition::balanced(pool_size(), world().size());
        const Matrix trained = trainer.train(batch, ids, targets).columns({0, decoded});

        CHECK(matches(trained, expected, tolerance(DType::bf16, 8)));
        if (invariant) {
            CHECK(matches(trained, expected, exact));
        } else if (world().size() > 1) {
            CHECK_FALSE(matches(trained, expected, exact));
        }
    }
}

}  // namespace
}  // namespace weft::test

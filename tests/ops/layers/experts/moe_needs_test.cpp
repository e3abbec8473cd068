// Over peer memory, a token goes only to the ranks that hold one of its experts.

#include <cmath>

#include <weft/fill.hpp>

#include "ops/layers/experts/moe_trial.hpp"
#include "ops/pipeline/peer_support.hpp"
#include "pipeline/pipelines.hpp"
#include "pipeline/token_needs.hpp"
#include "support/trace_file.hpp"

namespace weft::test {
namespace {

/// Fills with `value` the rows of other ranks' tokens that name none of the two experts of `rank`.
Matrix where_needed(Matrix rows, const Matrix& ids, const Partition& tokens, int rank, double value) {
    for (std::int64_t token = 0; token < rows.height(); ++token) {
        bool is_needed = token >= tokens.range(rank).begin && token < tokens.range(rank).end;
        for (std::int64_t slot = 0; slot < ids.width(); ++slot) {
            is_needed = is_needed || std::floor(ids(token, slot) / 2) == rank;
        }
        for (std::int64_t column = 0; !is_needed && column < rows.width(); ++column) {
            rows(token, column) = value;
        }
    }
    return rows;
}

TEST_CASE("Peer memory moves only the tokens that a rank needs", "[moe][peer]") {
    need_peers();
    constexpr DType dtype = DType::bf16;
    constexpr double untouched = 77;
    const int ranks = world().size();
    const int rank = world().rank();
    Stream stream = device().make_stream();
    std::uint64_t seed = 0;  // Each round finds the rows of the one before in the staging.
    for (const auto& [total, width] :
         {std::pair{53, 8}, {53, 8}, {53, 301}, {1, 8}, {40, 2312}, {2000, 16}}) {
        CAPTURE(total, width);
        const Matrix ids = random_integers(total, 2, -1, 2 * ranks - 1, ++seed);
        const Tensor on_ids = upload(ids, DType::i32, stream);
        const auto term_of = [&, rows = total, columns = width](int source) {
            return random_integers(rows, columns, -9, 9, 100 * seed + source);
        };
        const auto tokens = detail::Tokens::of_whole(detail::Check("test", device()), world(),
                                                     {detail::Spread::scattered}, "ids", on_ids);
        const detail::TokenNeeds needs(tokens, on_ids, Partition::balanced(std::int64_t{2} * ranks, ranks));
        detail::OverlapRequest request(Overlap::peer);
        request.needs = &needs;

        const Tensor x = upload(term_of(0).rows(tokens.block()), dtype, stream);
        const auto gather = detail::gather_pipeline(tokens, x, request, stream);
        fill(gather->buffer(), untouched, stream);
        gather->finish(stream);
        CHECK(matches(gather->buffer(), where_needed(term_of(0), ids, tokens.partition(), rank, untouched),
                      exact, stream));

        const GuardedTensor y(x.shape(), dtype, stream);
        const auto reduce = detail::reduce_pipeline(tokens, {.y = y}, request, stream).pipeline;
        assign(reduce->buffer(), term_of(rank), stream);
        for (std::size_t step = 0; step < reduce->steps().size(); ++step) {
            reduce->release(step, stream);
        }
        reduce->finish(stream);
        Matrix sums(total, width);
        for (int source = 0; source < ranks; ++source) {
            sums = sums + where_needed(term_of(source), ids, tokens.partition(), source, 0);
        }
        CHECK(matches(y, sums.rows(tokens.block()), exact, stream));
    }
}

TEST_CASE("A mixture of experts that sends tokens only where they are needed gives the ring's results",
          "[moe][peer]") {
    Stream stream = device().make_stream();
    for (const Given given : {Given::nothing, Given::ids}) {
        for (const int recompute : {0, 2}) {
            MoeCase c{.layer = gpt_oss_like(), .tokens = 100, .given = given, .residual = true};
            c.layer.routing = {.experts = 7, .top_k = 2};
            c.layer.dtype = DType::bf16;
            c.forward.recompute = recompute;
            c.forward.partial_sums = recompute == 2 ? PartialSums::f32 : PartialSums::same;
            const auto results_of = [&](Overlap overlap) {
                c.forward.overlap = overlap;
                MoeTrial trial(c, stream);
                trial.step();
                trial.refill(1);
                trial.step();
                return trial.results();
            };
            const auto of_ring = results_of(Overlap::ring);
            CHECK(results_of(Overlap::peer) == of_ring);
        }
    }
}

TEST_CASE("A mixture of experts picks tokens in every pass, unless all ranks need all", "[moe][peer]") {
    need_peers();
    Stream stream = device().make_stream();
    const auto transfers_of = [&](const MoeOptions& options) {
        MoeCase c{.layer = options, .forward = {.overlap = Overlap::peer}};
        MoeTrial trial(c, stream);
        Trace trace(world());
        trial.step();
        return std::ssize(TraceFile(trace).spans("needed tokens"));
    };
    // x and y, then x, dy and dx, between each pair of ranks.
    const int ranks = world().size();
    MoeOptions options = mixtral_like();
    CHECK(transfers_of(options) == (world().rank() == 0 ? 5 * ranks * (ranks - 1) : 0));
    options.split = ExpertSplit::hidden;
    CHECK(transfers_of(options) == 0);
    CHECK(transfers_of(qwen2_like()) == 0);
}

}  // namespace
}  // namespace weft::test

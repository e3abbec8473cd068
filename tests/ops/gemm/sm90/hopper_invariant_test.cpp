// Every configuration that an invariant problem is offered gives the same bits.

#include <set>

#include <weft/fill.hpp>

#include "gemm/engine.hpp"
#include "gemm/invariant/sliced_plan.hpp"
#include "kernels/grouped/kernels.hpp"
#include "ops/gemm/sm90/hopper_case.hpp"
#include "support/turns.hpp"

namespace weft::test {
namespace {

/// Compares the outputs of each configuration with those that the fixture holds now. Returns their tiles.
std::set<detail::sm90::TileKind> compare_configs(detail::sm90::Sm90Kernels& kernels,
                                                 const detail::GemmProblem& problem,
                                                 const GemmFixture& fixture, Stream& stream) {
    const std::map<std::string, Matrix> first = fixture.outputs();
    std::set<detail::sm90::TileKind> tiles;
    for (const detail::sm90::Config& config : configs_for(problem, kernels.limits())) {
        INFO(to_string(config));
        tiles.insert(config.tile);
        fixture.reset();
        kernels.make_plan(problem, config, device())->run(problem, stream);
        for (const auto& [name, values] : fixture.outputs()) {
            INFO(name);
            CHECK(matches(values, first.at(name), exact));
        }
    }
    return tiles;
}

TEST_CASE("all invariant configurations of a product have the same bits", "[gpu][hopper][invariant]") {
    Stream stream = stream_on_hopper();
    detail::sm90::Sm90Kernels kernels(device());
    constexpr GemmPolicy policy{.tune = false, .invariant = true};
    std::vector<EpilogueCase> epilogues = common_epilogues();
    for (const Activation activation : gemm_activations) {
        epilogues.push_back({.kind = EpilogueKind::activation, .activation = activation, .bias = true});
    }
    for (const EpilogueCase& epilogue : epilogues) {
        for (const DType dtype : half_types) {
            if (epilogue.kind == EpilogueKind::gradient || epilogue.row_sums || !my_turn()) {
                continue;
            }
            const GemmCase one = make_case({150, 136, 587}, epilogue, forward, dtype);
            INFO(to_string(one));
            const GemmFixture fixture(one, stream);
            fixture.run(policy);
            CHECK(fixture.results());
            CHECK(compare_configs(kernels, problem_of(fixture, policy), fixture, stream).size() >= 3);
        }
    }
}

TEST_CASE("the kernels that add up slices have the bits of a GEMM for each", "[gpu][hopper][invariant]") {
    Stream stream = stream_on_hopper();
    detail::sm90::Sm90Kernels kernels(device());
    std::size_t turn = 0;
    // Eight uneven slices, three, and one. With 8 SMs, a block takes several tiles.
    for (const GemmSize size : {GemmSize{150, 264, 1400}, {3, 392, 1024}, {700, 520, 328}, {40, 136, 72}}) {
        for (const EpilogueCase& epilogue :
             {EpilogueCase{},
              {.bias = true, .residual = true},
              {.bias = true, .residual = true, .in_place = true, .f32_vectors = true}}) {
            const GemmCase one =
                make_case(size, epilogue, turn % 3 == 2 ? dx : forward, half_types[turn % 2]);
            ++turn;
            if (!my_turn()) {
                continue;
            }
            const GemmFixture fixture(one, stream);
            for (const auto& [in_f32, max_sms] : {std::pair(false, 0), {true, 0}, {false, 8}}) {
                INFO(to_string(one) << ", slices in f32 " << in_f32 << ", max_sms " << max_sms);
                detail::GemmProblem problem =
                    problem_of(fixture, {.tune = false, .max_sms = max_sms, .invariant = true});
                problem.cut_into_slices(in_f32);
                fixture.reset();
                detail::sliced_plan(problem, stream)->run(problem, stream);
                const auto tiles = compare_configs(kernels, problem, fixture, stream);
                CHECK(tiles.contains(detail::sm90::TileKind::wide) == !in_f32);
                CHECK((tiles.contains(detail::sm90::TileKind::short_split) || max_sms > 0 ||
                       context().shares_gpus()));
            }
        }
    }
}

TEST_CASE("an invariant grouped product has the portable kernel's bits", "[gpu][hopper][invariant]") {
    using namespace detail;
    Stream stream = stream_on_hopper();
    constexpr std::int64_t n = 264;
    constexpr std::int64_t k = 584;
    std::vector<GroupedEpilogue> epilogues(1);
    for (const Activation activation : gemm_activations) {
        epilogues.push_back({.kind = GroupedEpilogue::Kind::activation, .activation = {activation, {}}});
    }
    epilogues.push_back(
        {.kind = GroupedEpilogue::Kind::activation, .activation = {Activation::swiglu, SwigluClamp{}}});
    for (const DType dtype : half_types) {
        const Tensor x({500, k}, dtype, stream);
        const Tensor weights({2 * n + 1, k}, dtype, stream);
        fill_normal(x, 0, 1, stream);
        fill_normal(weights, 0, 0.1F, stream, {.seed = 1});
        for (GroupedEpilogue epilogue : epilogues) {
            for (const std::int64_t rows : {40, 500}) {  // The streaming kernel, and the persistent one.
                INFO("activation " << weft::to_string(epilogue.activation.kind) << " on " << rows << " rows");
                const Tensor d({rows, n}, dtype, stream);
                epilogue.d = StackedMatrix(d);
                epilogue.bias = MatrixRef(weights.rows({2 * n, 2 * n + 1}).columns({0, n}));
                epilogue.is_invariant = true;
                const GroupedProduct product = GroupedProduct::by_rows(
                    Groups::single({0, rows}), dtype, GroupedOperand::gathered(x), Direction::forward,
                    {weights.rows({0, n})},
                    {epilogue.has_gate_product() ? weights.rows({n, 2 * n}) : TensorView()}, epilogue);
                GroupedKernels::of(device()).run(product, stream);
                const Matrix portable = download(d, stream);
                fill(d, 0, stream);
                REQUIRE(GemmEngine::of(device()).run_own_kernel(product, stream));
                CHECK(matches(d, portable, exact, stream));
            }
        }
    }
}

}  // namespace
}  // namespace weft::test

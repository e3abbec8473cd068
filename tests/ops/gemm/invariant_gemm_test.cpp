// gemm under GemmPolicy::invariant: layouts, the other rows, and what it refuses.

#include "gemm/invariant/padded_plan.hpp"
#include "ops/gemm/gemm_case.hpp"
#include "ops/layers/invariant/batches.hpp"
#include "support/turns.hpp"

namespace weft::test {
namespace {

constexpr GemmPolicy in_fixed_order{.tune = false, .invariant = true};

void run_padded(const GemmFixture& fixture, Stream& stream) {
    const GemmOptions options = fixture.options(in_fixed_order);
    const detail::GemmProblem problem{.a = fixture["a"],
                                      .b = fixture["b"],
                                      .d = detail::Output{fixture["d"], options.epilogue},
                                      .accumulate = options.accumulate,
                                      .policy = in_fixed_order};
    detail::padded_plan(problem, stream)->run(problem, stream);
}

TEST_CASE("an invariant gemm has the same bits in any layout, and on padded copies", "[invariant]") {
    need_invariance();
    Stream stream = device().make_stream();
    const Layout aligned{.stride_multiple = 8};
    const Layout turned{.column_major = true, .stride_multiple = 8};
    const Layout odd{.padding = 1, .step = 2, .offset = 1};
    for (const EpilogueCase& epilogue : common_epilogues()) {
        for (const GemmSize size : {GemmSize{37, 136, 200}, {19, 43, 77}, {1, 1, 1}}) {
            if (epilogue.kind == EpilogueKind::gradient || epilogue.row_sums || !my_turn()) {
                continue;
            }
            std::map<std::string, Matrix> first;
            for (const GemmCase& one :
                 {GemmCase{size, DType::bf16, epilogue, aligned, turned, aligned, aligned},
                  {size, DType::bf16, epilogue, turned, aligned, turned, turned},
                  {size, DType::bf16, epilogue, odd, odd, odd, odd, odd}}) {
                INFO(to_string(one));
                const GemmFixture fixture(one, stream);
                for (const bool is_padded : {false, true}) {
                    fixture.reset();
                    is_padded ? run_padded(fixture, stream) : fixture.run(in_fixed_order);
                    CHECK(fixture.results());
                    for (const auto& [name, values] : fixture.outputs()) {
                        INFO(name << ", padded " << is_padded);
                        CHECK(matches(values, first.try_emplace(name, values).first->second, exact));
                    }
                }
            }
        }
    }
}

TEST_CASE("an invariant gemm refuses gradients, and on a GPU other types than 16 bits", "[invariant]") {
    need_invariance();
    Stream stream = device().make_stream();
    for (const EpilogueCase& epilogue : {EpilogueCase{.row_sums = true}, {.kind = EpilogueKind::gradient}}) {
        const GemmFixture fixture({.size = {8, 8, 8}, .epilogue = epilogue}, stream);
        CHECK_THROWS_NAMING(fixture.run(in_fixed_order), InvalidArgument, "policy.invariant", "gradients");
    }
    if (on_gpu()) {
        const GemmFixture fixture({.size = {8, 8, 8}, .dtype = DType::f32}, stream);
        CHECK_THROWS_NAMING(fixture.run(in_fixed_order), InvalidArgument, "policy.invariant", "bf16", "f32");
    }
}

}  // namespace
}  // namespace weft::test

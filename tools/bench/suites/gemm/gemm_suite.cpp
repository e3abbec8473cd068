// One GEMM with an epilogue, against the bare GEMM.

#include <algorithm>
#include <tuple>

#include <fmt/format.h>

#include <weft/error.hpp>

#include "bench/harness/suite.hpp"
#include "bench/harness/workload.hpp"
#include "bench/suites/gemm/floor.hpp"
#include "bench/suites/gemm/fp8_variant.hpp"
#include "bench/suites/gemm/gemm_epilogue.hpp"
#include "bench/suites/layers/invariant_variant.hpp"
#include "bench/suites/layers/mlp_presets.hpp"

namespace weft::bench {
namespace {

Outcome time_gemm(const GemmShape& shape, const Session& session) {
    const DType dtype = session.settings.dtype;
    Stream& stream = session.stream;
    TensorStore store(dtype, stream, 1);
    TensorStore unrelated(dtype, stream, 2);
    const std::int64_t weights = shape.k * shape.merged_n();
    const Rotation rotation = shape.layout == OperandLayout::dw
                                  ? Rotation()
                                  : Rotation::plan(shape.m, weights * size_of(dtype), session);

    const TensorView a = store.matrix(shape.m, shape.k, shape.layout == OperandLayout::dw);
    std::vector<TensorView> bs;
    while (std::ssize(bs) < rotation.copies) {
        bs.push_back((bs.empty() ? store : unrelated)
                         .matrix(shape.k, shape.merged_n(), shape.layout == OperandLayout::forward,
                                 weight_deviation(shape.k)));
    }
    const EpilogueSetup setup(shape, a, bs.back(), store, stream);
    const Range up{0, shape.n};

    Contest contest{shape.name, shape.description(),
                    2 * static_cast<double>(shape.m) * static_cast<double>(weights), rotation.steps};
    const auto make_variant = [&](const GemmPolicy& policy) {
        const auto step = [&, policy](std::size_t copy) {
            gemm(a, bs[copy].columns(up), setup.d(), stream, setup.options(bs[copy], policy));
        };
        const auto plan = [&, policy] {
            return describe_gemm(a, bs[0].columns(up), setup.d(), stream, setup.options(bs[0], policy));
        };
        return Variant{.step = rotation.over(step), .expectations = setup.expectations(), .plan = plan};
    };
    add_library_variants(contest, session, all_forced_paths, make_variant);
    if (session.settings.invariant && shape.kind != EpilogueKind::gradient &&
        shape.kind != EpilogueKind::row_sums) {
        contest.variants.emplace_back(make_variant({.invariant = true})).name = "invariant";
    }

    const TensorView bare_d = unrelated.empty({shape.m, shape.merged_n()}, dtype);
    const Step bare = rotation.over(
        [&](std::size_t copy) { session.platform.bare_gemm(a, bs[copy], bare_d, /*accumulate=*/false); });
    const bool on_gpu = session.job.device().kind() == DeviceKind::cuda;
    const Expectation product = expect_product("d", a, bs.back(), bare_d, stream);
    contest.variants.insert(contest.variants.begin() + 1,
                            bare_variant(on_gpu ? "cublas" : "blas", bare, {product}));
    if (on_gpu && session.wants("floor")) {
        std::vector<Product> copies(bs.size());
        std::ranges::transform(bs, copies.begin(),
                               [&](const TensorView& b) { return Product{a, b, bare_d}; });
        const BareGemm fastest = fastest_bare_gemm(copies, session);
        Variant floor = bare_variant(
            "floor", rotation.over([=](std::size_t copy) { fastest.queue(copies[copy]); }), {product});
        floor.plan = [name = fastest.name] { return name; };
        contest.variants.insert(contest.variants.begin() + 1, std::move(floor));
    }
    if (shape.kind == EpilogueKind::plain && shape.layout == OperandLayout::forward && session.wants("fp8")) {
        contest.variants.push_back(fp8_variant(a, bs, rotation, unrelated, stream));
    }
    contest.unrelated_bytes = unrelated.bytes();
    return with_cost_of_invariance(hold(contest, session));
}

std::vector<GemmShape> gemms_of(const MlpShape& mlp) {
    using enum OperandLayout;
    const auto [tokens, width, hidden] = std::tuple(mlp.tokens, mlp.width, mlp.hidden);
    const EpilogueKind up_kind = mlp.forward_only ? EpilogueKind::activation : EpilogueKind::activation_saved;
    std::vector<GemmShape> gemms{
        {"up", tokens, hidden, width, up_kind, forward, mlp.activation, mlp.bias},
        {"down", tokens, width, hidden, mlp.bias ? EpilogueKind::bias : EpilogueKind::plain, forward},
        {"down-dw", width, hidden, tokens, mlp.bias ? EpilogueKind::row_sums : EpilogueKind::plain, dw},
        {"down-dx", tokens, hidden, width, EpilogueKind::gradient, dx, mlp.activation, mlp.bias},
        {"up-dx", tokens, width, mlp.merged_hidden(), EpilogueKind::plain, dx},
        {"up-dw", mlp.merged_hidden(), width, tokens, EpilogueKind::plain, dw},
    };
    gemms.resize(mlp.forward_only ? 2 : gemms.size());
    for (GemmShape& shape : gemms) {
        shape.name = mlp.name + "/" + shape.name;
    }
    return gemms;
}

GemmShape sized(std::int64_t m, std::int64_t n, std::int64_t k) {
    return {fmt::format("{}x{}x{}", m, n, k), m, n, k};
}

std::vector<Entry> gemm_entries(const Settings& settings) {
    const std::vector<GemmShape> presets{sized(4096, 4096, 4096), sized(8192, 8192, 8192),
                                         sized(16384, 3072, 768), sized(16384, 4096, 1024),
                                         sized(8192, 2048, 4096), sized(8192, 6144, 12288)};
    std::vector<Entry> entries;
    const auto add_with_epilogues = [&](GemmShape shape) {
        shape.activation = settings.activation.value_or(Activation::gelu_tanh);
        shape.bias = settings.bias.value_or(!is_gated(shape.activation));
        for (const NamedEpilogue& epilogue :
             select("--epilogue", settings.epilogues.value_or("plain"), named_epilogues())) {
            shape.kind = epilogue.kind;
            shape.layout = settings.layout.value_or(epilogue.usual_layout);
            entries.emplace_back(std::bind_front(time_gemm, shape));
        }
    };
    if (settings.has_shape()) {
        add_with_epilogues(sized(parse_size("--tokens", settings.tokens),
                                 parse_size("--hidden", settings.hidden),
                                 parse_size("--width", settings.width)));
    } else if (settings.presets.empty()) {
        std::ranges::for_each(presets, add_with_epilogues);
    }

    std::vector<std::string> names = names_of(presets);
    std::ranges::copy(names_of(mlp_presets()), std::back_inserter(names));
    for (const std::string& word : split_list(settings.presets)) {
        const std::size_t index = index_of("--preset", word, names);
        if (index < presets.size()) {
            add_with_epilogues(presets[index]);
            continue;
        }
        if (settings.epilogues || settings.layout) {
            throw InvalidArgument(
                fmt::format("--epilogue and --layout do not apply to {}, whose GEMMs have their own", word));
        }
        for (const GemmShape& shape : gemms_of(mlp_presets()[index - presets.size()].adjusted(settings))) {
            entries.emplace_back(std::bind_front(time_gemm, shape));
        }
    }
    return entries;
}

}  // namespace

Suite gemm_suite() {
    return {.name = "gemm",
            .flags = {"--activation", "--bias", "--epilogue", "--layout", "--busy-sms", "--invariant"},
            .variants = {"weft", "floor", "cublas", "blas", "hopper", "cublaslt-epilogue", "cublaslt-unfused",
                         "fp8", "invariant"},
            .entries = gemm_entries};
}

}  // namespace weft::bench

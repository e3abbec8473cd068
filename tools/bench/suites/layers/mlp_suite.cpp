// One step of the sequence-parallel MLP, against the bare GEMMs inside it.

#include <memory>
#include <tuple>
#include <utility>

#include <weft/error.hpp>
#include <weft/mlp.hpp>

#include "bench/harness/suite.hpp"
#include "bench/harness/workload.hpp"
#include "bench/suites/communication/strategies.hpp"
#include "bench/suites/layers/invariant_variant.hpp"
#include "bench/suites/layers/mlp_floor.hpp"
#include "bench/suites/layers/mlp_presets.hpp"
#include "bench/suites/layers/mlp_reference.hpp"
#include "bench/suites/layers/random_weights.hpp"

namespace weft::bench {
namespace {

/// Keeps the reference's weights from one token count of a sweep to the next.
class KeptWeights {
public:
    /// For the layer that make_mlp makes from these. Null for the first of several, which may be the only
    /// one.
    FetchedWeights* of(const MlpShape& shape, std::uint64_t seed) {
        const Key key{shape.name, shape.width, shape.hidden, seed};
        if (std::exchange(key_, key) == key) {
            return &weights_;
        }
        weights_ = {};
        return nullptr;
    }

private:
    using Key = std::tuple<std::string, std::int64_t, std::int64_t, std::uint64_t>;

    Key key_;
    FetchedWeights weights_;
};

/// A step's collectives alone, and in sequence with its `floor`. Backward gathers dy, and x once more.
void add_communication(Contest& contest, const Variant& floor, const MlpShape& shape, const Ranks& ranks,
                       const Rotation& rotation, TensorStore& store, const Session& session) {
    Variant alone =
        make_communication(ranks, shape.forward_only ? 1 : 3, shape.forward_only ? 1 : 2, store, session);
    alone.step = rotation.over([once = alone.step](std::size_t /*copy*/) { once(); });
    Expectations of_both = floor.expectations;
    of_both.insert(of_both.end(), alone.expectations.begin(), alone.expectations.end());
    const auto both = [first = alone.step, second = floor.step] {
        first();
        second();
    };
    contest.variants.push_back(std::move(alone));
    contest.variants.push_back(bare_variant("sequence", both, std::move(of_both)));
}

/// A forward, and unless it is for inference a backward, as calls that can be timed apart.
std::vector<Step> parts_of_step(ParallelMlp& layer, const MlpActivations& data, const ForwardOptions& options,
                                Stream& stream) {
    const auto saved = std::make_shared<Saved>();
    std::vector<Step> parts{[&, saved, options, x = data.x.rows(data.own_tokens)] {
        *saved = layer.forward(x, data.y, stream, options);
    }};
    if (!options.inference) {
        parts.emplace_back([&, saved, dy = data.dy.rows(data.own_tokens)] {
            layer.backward(std::exchange(*saved, Saved()), dy, data.dx, stream);
        });
    }
    return parts;
}

/// e4m3 rounds by 2.7% on average, once in each of up, gate and down: about 5% together.
Expectations with_fp8_inputs(Expectations expectations) {
    for (Expectation& expectation : expectations) {
        expectation.allowed.l2 += 1.0 / 16;
        expectation.allowed.of_largest += 1.0 / 8;
    }
    return expectations;
}

Outcome time_mlp(const MlpShape& shape, KeptWeights& kept, const Session& session) {
    const Settings& settings = session.settings;
    const auto bytes_in_use = [&] { return session.job.device().memory_usage().in_use; };
    const std::int64_t weights = shape.width * (shape.merged_hidden() + shape.hidden);
    const WeightFormat format = weight_format(shape.weights);
    const auto weight_bytes =
        static_cast<std::int64_t>(static_cast<double>(weights) * bytes_per_weight(format, settings.dtype));
    const Rotation rotation =
        shape.forward_only ? Rotation::plan(shape.tokens, weight_bytes, session) : Rotation();

    // Every rank makes all of x and dy, for the floor and the reference. The layer sees its own rows only.
    TensorStore store(settings.dtype, session.stream, 1);
    const Ranks ranks(session, store.random({shape.tokens, shape.width}), settings.local_link);
    const Range own = ranks.own();
    MlpActivations data{
        .own_tokens = own, .x = ranks.activation(), .y = store.random({own.size(), shape.width})};
    if (!shape.forward_only) {
        data.dy = store.random(data.x.shape());
        ranks.match_absent(data.dy);
        data.dx = store.random(data.y.shape());
    }
    std::vector<ParallelMlp> layers;
    layers.push_back(make_mlp(shape, 0, ranks.group(), session));
    const std::int64_t others_rows = data.x.bytes() - data.y.bytes() + data.dy.bytes() - data.dx.bytes();
    const std::int64_t before_copies = bytes_in_use();
    while (std::ssize(layers) < rotation.copies) {
        layers.push_back(make_mlp(shape, layers.size(), ranks.group(), session));
    }

    Contest contest{.name = shape.name,
                    .shape = shape.description(),
                    .flops = (shape.forward_only ? 2 : 6) * static_cast<double>(shape.tokens) *
                             static_cast<double>(weights),
                    .steps = rotation.steps,
                    .unrelated_bytes = others_rows + bytes_in_use() - before_copies};
    contest.shape.emplace_back("recompute", std::int64_t{settings.recompute});
    FetchedWeights* const fetched = kept.of(shape, layers.size() - 1);
    Expectations expectations = expect_mlp(layers.back(), data, session.stream, fetched);
    for (Expectation& expectation : expectations) {
        if (expectation.name == "y" || expectation.name == "dx") {
            ranks.add_absent_terms(expectation);
        }
    }
    const auto make_variant = [&](Overlap overlap, const GemmPolicy& policy, bool weight_only = false) {
        const ForwardOptions options{.total_tokens = shape.tokens,
                                     .overlap = overlap,
                                     .recompute = settings.recompute,
                                     .inference = shape.forward_only,
                                     .policy = policy,
                                     .weight_only = weight_only};
        std::vector<std::vector<Step>> parts;
        parts.reserve(layers.size());
        for (ParallelMlp& layer : layers) {
            parts.push_back(parts_of_step(layer, data, options, session.stream));
        }
        const auto step = [parts](std::size_t copy) {
            for (const Step& part : parts[copy]) {
                part();
            }
        };
        const bool has_fp8_inputs = format.input != InputScaling::none && !weight_only;
        return Variant{.step = rotation.over(step),
                       .expectations = has_fp8_inputs ? with_fp8_inputs(expectations) : expectations,
                       .eager_parts = parts.back()};
    };
    add_library_variants(contest, session, all_forced_paths,
                         [&](const GemmPolicy& policy) { return make_variant(settings.overlap, policy); });
    if (settings.invariant) {
        contest.variants.emplace_back(make_variant(settings.overlap, {.invariant = true})).name = "invariant";
    }
    contest.variants.emplace_back(make_variant(settings.overlap, {.tune = false})).name = "untuned";
    if (format.input != InputScaling::none) {
        contest.variants.emplace_back(make_variant(settings.overlap, {}, true)).name = "weight-only";
    }

    TensorStore floor_store(settings.dtype, session.stream, 2);
    const bool wants_floor =
        session.wants("floor") || (ranks.group().size() > 1 && session.wants("sequence"));
    const bool wants_cublas = session.job.device().kind() == DeviceKind::cuda && session.wants("cublas");
    Variant floor;
    if (wants_floor || wants_cublas) {
        const MlpGemms gemms(shape, data, rotation, floor_store);
        if (wants_cublas) {
            contest.variants.insert(contest.variants.begin() + 1, gemms.cublas(session));
        }
        if (wants_floor) {
            floor = gemms.floor(session);
            contest.variants.insert(contest.variants.begin() + 1, floor);
        }
    }
    if (ranks.group().size() > 1) {
        add_communication(contest, floor, shape, ranks, rotation, floor_store, session);
        add_forced_strategies(contest, ranks, session,
                              [&](Overlap forced) { return make_variant(forced, {}); });
        if (settings.overlap == Overlap::automatic) {
            contest.variants.front().plan = [&] {
                return automatic_choice(ranks, PipelineKind::gather, session);
            };
        }
    }
    contest.unrelated_bytes += floor_store.bytes() + (fetched != nullptr ? fetched->device_bytes() : 0);
    return with_cost_of_invariance(hold_strategies(contest, {"floor", "cublas"}, ranks, session));
}

std::vector<Entry> mlp_entries(const Settings& settings) {
    if (settings.local_link && (settings.host_link || settings.world_size > 1)) {
        throw InvalidArgument("--local-link is for one process, without --host-link");
    }
    if (settings.invariant && weight_format(settings.weights).input == InputScaling::token) {
        throw InvalidArgument("--invariant does not take --weights " + settings.weights +
                              ", whose scale for each token depends on the ranks");
    }
    const auto kept = std::make_shared<KeptWeights>();
    std::vector<Entry> entries;
    for (const MlpShape& shape : shapes_for(settings, mlp_presets(), mlp_sweep())) {
        // For its checks, which refuse a list before its first table.
        Ranks::are_synthetic(settings, shape.tokens, settings.local_link);
        entries.emplace_back([=](const Session& session) { return time_mlp(shape, *kept, session); });
    }
    return entries;
}

}  // namespace

Suite mlp_suite() {
    return {.name = "mlp",
            .flags = {"--activation", "--bias", "--recompute", "--forward-only", "--overlap", "--host-link",
                      "--local-link", "--busy-sms", "--weights", "--invariant"},
            .variants = {"weft", "floor", "cublas", "invariant", "untuned", "weight-only", "hopper",
                         "cublaslt-epilogue", "cublaslt-unfused", "communication", "sequence", "off", "ring",
                         "peer"},
            .entries = mlp_entries,
            .summarizes_sweeps = true};
}

}  // namespace weft::bench

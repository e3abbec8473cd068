// One step of a sequence-parallel mixture of experts, routing included, against batched GEMMs on equal
// groups.

#include <algorithm>
#include <memory>
#include <utility>

#include <weft/copy.hpp>
#include <weft/fill.hpp>
#include <weft/moe.hpp>

#include "bench/harness/suite.hpp"
#include "bench/harness/workload.hpp"
#include "bench/suites/layers/invariant_variant.hpp"
#include "bench/suites/layers/moe_expectations.hpp"
#include "bench/suites/layers/random_weights.hpp"

namespace weft::bench {
namespace {

struct MoeShape {
    std::string name;
    std::int64_t tokens;
    std::int64_t width;
    std::int64_t hidden;  // Of what one rank holds of an expert.
    std::int64_t experts;
    std::int64_t top_k;
    bool forward_only = false;
    bool is_skewed = false;  // Half of each token's slots go to the first expert.
};

std::vector<MoeShape> moe_shapes(const Settings& settings) {
    if (!settings.has_shape()) {
        if (settings.experts || settings.top_k) {
            throw InvalidArgument("--experts and --top-k go with --tokens, --width and --hidden");
        }
        return select<MoeShape>("--preset", settings.presets,
                                {{"qwen3-30b", 16384, 2048, 768, 128, 8},
                                 {"mixtral-tp8", 16384, 4096, 1792, 8, 2},
                                 {"qwen3-30b-skewed", 16384, 2048, 768, 128, 8, false, true},
                                 {"qwen3-30b-decode", 16, 2048, 768, 128, 8, true},
                                 {"mixtral-tp8-decode", 16, 4096, 1792, 8, 2, true}});
    }
    const std::int64_t experts = settings.experts.value_or(8);
    const std::int64_t top_k = settings.top_k.value_or(std::min<std::int64_t>(2, experts));
    if (top_k > experts) {
        throw InvalidArgument("--top-k cannot exceed --experts");
    }
    std::vector<MoeShape> shapes;
    for (const std::int64_t tokens : parse_sizes("--tokens", settings.tokens)) {
        shapes.push_back({"custom", tokens, parse_size("--width", settings.width),
                          parse_size("--hidden", settings.hidden), experts, top_k});
    }
    return shapes;
}

ParallelMoe make_moe(const MoeShape& shape, std::uint64_t seed, const Session& session) {
    const Settings& settings = session.settings;
    const Group& group = session.job.world();
    const std::int64_t hidden = shape.hidden * (settings.split == ExpertSplit::hidden ? group.size() : 1);
    const WeightFormat format = weight_format(settings.weights);
    const auto initialize = [=, width = shape.width](const Parameter& parameter, Stream& stream) {
        fill_parameter(parameter, parameter.name.starts_with("router") ? WeightFormat() : format,
                       parameter.name.starts_with("down") ? hidden : width, seed, stream);
    };
    return {group,
            {.features = shape.width,
             .hidden_features = hidden,
             .routing = {.experts = shape.experts, .top_k = shape.top_k},
             .dtype = settings.dtype,
             .split = settings.split,
             .parameters = {.gradients = !shape.forward_only,
                            .custom_initializer = initialize,
                            .formats = {format},
                            .whole_slices = settings.invariant}}};
}

/// This rank's share of the routing.
struct Load {
    std::int64_t rows = 0;
    std::int64_t busy_experts = 0;
};

/// Fills the routing of `data` by a forward on all tokens.
Load route(ParallelMoe& moe, const MoeShape& shape, const MoeActivations& data, Stream& stream) {
    const Tensor y(data.x.shape(), data.x.dtype(), stream);
    const Tensor loads({shape.experts}, DType::i64, stream);
    const ForwardOptions options{.sequence_parallel = false, .overlap = Overlap::off, .inference = true};
    moe.forward(data.x, y, stream, options, {.chosen_ids = data.ids});
    fill(data.ids.columns({0, shape.is_skewed ? shape.top_k / 2 : 0}), 0, stream);
    moe.forward(data.x, y, stream, options,
                {.ids = data.ids, .chosen_weights = data.weights, .loads = loads});
    Load load;
    for (const std::int64_t rows :
         to_vector<std::int64_t>(loads.rows(moe.parameter("up.weight").shard.ranges[0]), stream)) {
        load.rows += rows;
        load.busy_experts += rows > 0 ? 1 : 0;
    }
    return load;
}

/// The same rows, spread evenly over the same number of experts, with gate and up merged. A rank without rows
/// does one.
Variant moe_floor(const MoeShape& shape, const Load& load, const Rotation& rotation, TensorStore& store,
                  const Session& session) {
    const std::int64_t groups = std::max<std::int64_t>(load.busy_experts, 1);
    const std::int64_t rows = std::max<std::int64_t>((load.rows + groups / 2) / groups, 1);
    const auto make = [&](std::int64_t height, std::int64_t width) {
        return store.random({groups, height, width});
    };
    const TensorView x = make(rows, shape.width);
    const TensorView h = make(rows, shape.hidden);
    const TensorView z = make(rows, 2 * shape.hidden);
    const TensorView y = make(rows, shape.width);
    std::vector<std::vector<Product>> copies;
    for (int copy = 0; copy < rotation.copies; ++copy) {
        const TensorView up =
            store.random({groups, 2 * shape.hidden, shape.width}, weight_deviation(shape.width));
        const TensorView down =
            store.random({groups, shape.width, shape.hidden}, weight_deviation(shape.hidden));
        std::vector<Product>& products = copies.emplace_back();
        products = {{x, up.transposed(), z}, {h, down.transposed(), y}};
        if (!shape.forward_only) {
            products.insert(products.end(), {{y, down, make(rows, shape.hidden)},
                                             {y.transposed(), h, make(shape.width, shape.hidden)},
                                             {z, up, make(rows, shape.width)},
                                             {z.transposed(), x, make(2 * shape.hidden, shape.width)}});
        }
    }
    const Step step = rotation.over([copies, &session](std::size_t copy) {
        for (const Product& product : copies[copy]) {
            session.platform.bare_batched_gemm(product);
        }
    });
    step();  // Gives the later products their inputs.
    Expectations expectations;
    for (const Product& product : copies.back()) {
        const auto [a, b, d] = product.at(groups - 1);
        expectations.push_back(expect_product("a batched product", a, b, d, session.stream));
    }
    return bare_variant("floor", step, std::move(expectations));
}

Outcome time_moe(const MoeShape& shape, const Session& session) {
    const Settings& settings = session.settings;
    const Group& world = session.job.world();
    Stream& stream = session.stream;
    const auto bytes_in_use = [&] { return session.job.device().memory_usage().in_use; };

    TensorStore store(settings.dtype, stream, 1);
    const Range own = Partition::balanced(shape.tokens, world.size()).range(world.rank());
    MoeActivations data{.own_tokens = own,
                        .x = store.random({shape.tokens, shape.width}),
                        .y = store.random({own.size(), shape.width}),
                        .ids = store.empty({shape.tokens, shape.top_k}, DType::i32),
                        .weights = store.empty({shape.tokens, shape.top_k}, DType::f32),
                        .are_ids_given = shape.is_skewed};
    if (!shape.forward_only) {
        data.dy = store.random(data.x.shape());
        data.dx = store.random(data.y.shape());
    }
    const std::int64_t expert_weights = 3 * shape.width * shape.hidden;
    const double weight_bytes = static_cast<double>(expert_weights * std::min(shape.experts, shape.top_k)) *
                                bytes_per_weight(weight_format(settings.weights), settings.dtype);
    const Rotation rotation =
        shape.forward_only ? Rotation::plan(shape.tokens, static_cast<std::int64_t>(weight_bytes), session)
                           : Rotation();
    std::vector<ParallelMoe> layers;
    layers.push_back(make_moe(shape, 0, session));
    const std::int64_t before_copies = bytes_in_use();
    while (std::ssize(layers) < rotation.copies) {
        layers.push_back(make_moe(shape, layers.size(), session));
    }
    const std::int64_t copies_bytes = bytes_in_use() - before_copies;
    const Load load = route(layers.back(), shape, data, stream);
    const Expectations expectations = expect_moe(layers.back(), data, stream);

    Contest contest{
        .name = shape.name,
        .shape = {{"tokens", shape.tokens},
                  {"width", shape.width},
                  {"hidden", shape.hidden},
                  {"experts", shape.experts},
                  {"top_k", shape.top_k},
                  {"split", std::string(settings.split == ExpertSplit::hidden ? "hidden" : "experts")},
                  {"forward_only", shape.forward_only},
                  {"weights", settings.weights},
                  {"recompute", std::int64_t{settings.recompute}}},
        .flops = (shape.forward_only ? 2 : 6) * static_cast<double>(load.rows) *
                 static_cast<double>(expert_weights),
        .steps = rotation.steps};
    const auto add_variant = [&](std::string name, Overlap overlap, const GemmPolicy& policy = {}) {
        const ForwardOptions options{.total_tokens = shape.tokens,
                                     .overlap = overlap,
                                     .recompute = settings.recompute,
                                     .inference = shape.forward_only,
                                     .policy = policy};
        const Routing routing{.ids = shape.is_skewed ? data.ids.rows(own) : TensorView()};
        const auto step = [&, options, routing](std::size_t copy) {
            Saved saved = layers[copy].forward(data.x.rows(own), data.y, stream, options, routing);
            if (saved) {
                layers[copy].backward(std::move(saved), data.dy.rows(own), data.dx, stream);
            }
        };
        contest.variants.push_back({std::move(name), rotation.over(step), expectations});
    };
    add_variant("weft", settings.overlap);
    if (settings.invariant) {
        add_variant("invariant", settings.overlap, {.invariant = true});
    }
    TensorStore floor_store(settings.dtype, stream, 2);
    if (session.wants("floor")) {
        contest.variants.push_back(moe_floor(shape, load, rotation, floor_store, session));
    }
    if (world.size() > 1) {
        add_variant("off", Overlap::off);
        add_variant("ring", Overlap::ring);
    }
    contest.unrelated_bytes = copies_bytes + floor_store.bytes() + data.x.bytes() - data.y.bytes() +
                              data.dy.bytes() - data.dx.bytes();
    return with_cost_of_invariance(hold(contest, session));
}

std::vector<Entry> moe_entries(const Settings& settings) {
    std::vector<Entry> entries;
    for (MoeShape& shape : moe_shapes(settings)) {
        shape.forward_only = shape.forward_only || settings.forward_only || settings.weights != "same";
        entries.emplace_back(std::bind_front(time_moe, shape));
    }
    return entries;
}

}  // namespace

Suite moe_suite() {
    return {.name = "moe",
            .flags = {"--experts", "--top-k", "--split", "--recompute", "--forward-only", "--overlap",
                      "--weights", "--invariant"},
            .variants = {"weft", "floor", "invariant", "off", "ring"},
            .entries = moe_entries};
}

}  // namespace weft::bench

#include "ops/layers/invariant/batches.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include <fmt/format.h>

#include <weft/error.hpp>
#include <weft/fill.hpp>

namespace weft::test {
namespace {

constexpr int most_ranks = 8;

/// Even, or cut at random. It draws as many numbers for any group.
Partition draw_token_split(RandomCase& random, std::int64_t tokens, int ranks) {
    std::vector<std::int64_t> sizes(most_ranks);
    std::ranges::generate(sizes, [&] { return random.between(0, tokens); });
    sizes.resize(static_cast<std::size_t>(ranks));
    sizes.back() = tokens;
    std::ranges::sort(sizes);
    std::adjacent_difference(sizes.begin(), sizes.end(), sizes.begin());
    return random.coin() ? Partition::balanced(tokens, ranks) : Partition::from_sizes(sizes);
}

/// Calls visit(batch, its differing_bits) for each of eight batches, and returns the results of the pool.
std::vector<HeldResult> compare_batches(RandomCase& random, const Model& model, bool invariant,
                                        const std::function<void(const Batch&, std::int64_t)>& visit) {
    std::vector<HeldResult> first = model(whole_pool(random.stream(), invariant));
    std::vector<Group> groups = random.groups();
    groups.push_back(Group::alone(device()));
    const auto offset = static_cast<std::size_t>(random.between(0, 99));
    std::size_t turn = 0;
    for (const bool sequence_parallel : {false, true}) {
        for (const Overlap overlap : {Overlap::automatic, Overlap::off, Overlap::ring, Overlap::peer}) {
            Batch batch{groups[(offset + turn++) % groups.size()], random.stream(), {}};
            batch.tokens.resize(static_cast<std::size_t>(random.one_in(4) ? 1 : random.size(pool_size())));
            std::ranges::generate(batch.tokens, [&] { return random.between(0, pool_size() - 1); });
            batch.options = {.sequence_parallel = sequence_parallel,
                             .overlap = overlap,
                             .recompute = static_cast<int>(random.between(0, 2)),
                             .inference = random.coin(),
                             .policy = {.tune = random.one_in(4),
                                        .max_sms = random.among({0, 0, 8, 50}),
                                        .invariant = invariant},
                             .token_partition = draw_token_split(random, batch.size(), batch.group.size())};
            INFO(batch.describe());
            random.delay(batch.group);
            const std::vector<HeldResult> results = model(batch);
            random.end_delays();
            visit(batch, differing_bits(batch, results, first));
        }
    }
    return first;
}

}  // namespace

Range Batch::own() const {
    return options.sequence_parallel ? options.token_partition.value().range(group.rank()) : Range{0, size()};
}

Matrix Batch::all_of(const Matrix& pool) const {
    Matrix rows(size(), pool.width());
    for (std::int64_t row = 0; row < size(); ++row) {
        for (std::int64_t column = 0; column < pool.width(); ++column) {
            rows(row, column) = pool(tokens[row], column);
        }
    }
    return rows;
}

Tensor Batch::upload_own(const Matrix& pool, DType dtype) const {
    return upload(all_of(pool).rows(own()), dtype, stream);
}

HeldResult Batch::whole_result(const TensorView& y, std::int64_t first_column) const {
    return {{0, size()}, download(y.axes() == 1 ? y.reshaped({size(), 1}) : y, stream), first_column};
}

std::string Batch::describe() const {
    return fmt::format("{} tokens on {} ranks, sequence_parallel {}, overlap {}, inference {}, max_sms {}",
                       size(), group.size(), options.sequence_parallel, static_cast<int>(options.overlap),
                       options.inference, options.policy.max_sms);
}

void need_invariance() {
    WEFT_SKIP_UNLESS(world().size() <= most_ranks, "the option takes at most 8 ranks");
    Stream stream = device().make_stream();
    const Tensor x({128, 128}, DType::bf16, stream);
    const Tensor y({128, 128}, DType::bf16, stream);
    try {
        describe_gemm(x, x.transposed(), y, stream, {.policy = {.invariant = true}});
    } catch (const InvalidArgument& refusal) {
        if (!on_gpu() || !missing_words(refusal.what(), {"invariant"}).empty()) {
            throw;
        }
        WEFT_SKIP(refusal.what());
    }
}

DType invariant_type(RandomCase& random) {
    return on_gpu() ? random.among({DType::bf16, DType::f16}) : random.compute_type();
}

std::int64_t invariant_width(RandomCase& random, std::int64_t most) {
    return random.one_in(3) ? random.between(16, most) : 8 * random.between(2, most / 8);
}

std::int64_t pool_size() {
    return on_gpu() ? 600 : 24;
}

ParameterOptions sliced_parameters(std::uint64_t seed) {
    return {.gradients = false, .initializer = Initializer::uniform, .seed = seed, .whole_slices = true};
}

Norm random_norm(const Group& group, std::int64_t features, NormKind kind, DType dtype) {
    const auto initialize = [](const Parameter& parameter, Stream& stream) {
        fill_uniform(parameter.value, 0.5F, 1.5F, stream, {.seed = parameter.name.size()});
    };
    return {group,
            {.features = features,
             .kind = kind,
             .dtype = dtype,
             .bias = kind == NormKind::layer,
             .parameters = {.custom_initializer = initialize}}};
}

Batch whole_pool(Stream& stream, bool invariant) {
    Batch batch{Group::alone(device()),
                stream,
                std::vector<std::int64_t>(pool_size()),
                {.policy = {.tune = false, .invariant = invariant},
                 .token_partition = Partition::balanced(pool_size(), 1)}};
    std::iota(batch.tokens.begin(), batch.tokens.end(), 0);
    return batch;
}

std::int64_t differing_bits(const Batch& batch, const std::vector<HeldResult>& results,
                            const std::vector<HeldResult>& first) {
    std::int64_t count = 0;
    for (std::size_t index = 0; index < results.size(); ++index) {
        const auto& [rows, values, first_column] = results[index];
        for (std::int64_t row = 0; row < rows.size(); ++row) {
            for (std::int64_t column = 0; column < values.width(); ++column) {
                const double expected =
                    first[index].values(batch.tokens[rows.begin + row], first_column + column);
                count += std::bit_cast<std::uint64_t>(values(row, column)) !=
                                 std::bit_cast<std::uint64_t>(expected)
                             ? 1
                             : 0;
            }
        }
    }
    return count;
}

void check_invariant(RandomCase& random, const Model& model, const Tolerance& near) {
    const std::vector<HeldResult> first = compare_batches(
        random, model, true, [](const Batch&, std::int64_t differences) { CHECK(differences == 0); });
    const std::vector<HeldResult> usual = model(whole_pool(random.stream(), false));
    for (std::size_t index = 0; index < first.size(); ++index) {
        INFO("result " << index);
        CHECK(matches(first[index].values, usual[index].values, near));
    }
}

std::int64_t differences_without_option(RandomCase& random, const Model& model) {
    Matrix total(1, 1);
    compare_batches(random, model, false, [&](const Batch&, std::int64_t differences) {
        total(0, 0) += static_cast<double>(differences);
    });
    const Tensor sum = upload(total, DType::i64, random.stream());
    world().all_reduce(sum, sum, random.stream());
    return static_cast<std::int64_t>(download(sum, random.stream())(0, 0));
}

}  // namespace weft::test

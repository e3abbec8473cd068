#include "pipeline/comparison.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include <fmt/ranges.h>

#include <weft/copy.hpp>

#include "backend.hpp"

namespace weft::detail {
namespace {

/// What the ranks tell each other first. Only if the digests of the fields differ do they send the fields.
struct CallSummary {
    std::uint64_t fields_digest = 0;
    std::uint64_t own_tokens_digest = 0;
    std::uint64_t deferred_names_digest = 0;
    std::uint64_t deferred_fields_digest = 0;
    std::array<char, 400> refusal{};  // Ends in a zero.
};

std::uint64_t digest_of(const std::vector<GroupState::Field>& fields) {
    std::string text;
    for (const GroupState::Field& field : fields) {
        text += field.text + '\n';
    }
    return std::hash<std::string>()(text);
}

template <class Enum>
std::string name_among(std::initializer_list<const char*> names, Enum value) {
    const auto index = static_cast<std::size_t>(value);
    return index < names.size() ? std::data(names)[index] : std::to_string(index);
}

std::span<const std::int64_t> leading_axes(const TensorView& view) {
    return {view.shape().begin(), static_cast<std::size_t>(std::max(view.axes() - 1, 0))};
}

std::string count_of_tokens(const TensorView& view) {
    return fmt::format("{} tokens", view ? Shape(leading_axes(view)).element_count() : 0);
}

}  // namespace

std::string sizes_of(const Partition& partition) {
    std::vector<std::int64_t> sizes(static_cast<std::size_t>(partition.parts()));
    for (int part = 0; part < partition.parts(); ++part) {
        sizes[part] = partition.size(part);
    }
    return fmt::format("[{}]", fmt::join(sizes, ", "));
}

bool Comparison::is_on(std::string_view operation, const Group& group, Stream& stream) {
    GroupState& state = group.state();
    return state.checks_calls() && !state.surroundings().is_in_callback &&
           GroupState::Call(state, operation, stream).is_checked();
}

void Comparison::add(const std::string& field, std::string_view advice) {
    fields_.push_back({field + place_, advice});
}

void Comparison::presence(std::string_view name, bool is_present) {
    add(fmt::format("{}{}", is_present ? "" : "no ", name));
}

void Comparison::add_options(const TokenSplit& split) {
    add(split.total ? fmt::format("total_tokens {}", *split.total) : "no total_tokens");
    add(split.partition ? "token_partition " + sizes_of(*split.partition) : "no token_partition");
}

void Comparison::add_options(Overlap overlap, PartialSums partial_sums, const GemmPolicy& policy) {
    option("overlap", name_among({"automatic", "off", "ring", "peer"}, overlap));
    option("partial_sums", name_among({"same", "f32"}, partial_sums));
    option("policy.tune", policy.tune);
    option("policy.allow_tf32", policy.allow_tf32);
    option("policy.max_sms", policy.max_sms);
    option("policy.invariant", policy.invariant);
    option("policy.path",
           name_among({"automatic", "cublaslt_unfused", "cublaslt_epilogue", "hopper"}, policy.path));
}

void Comparison::all_tokens(const TensorView& view) {
    option("type", view.dtype());
    add(count_of_tokens(view),
        "a tensor whose features are split holds the tokens of all ranks, with or without sequence_parallel");
    option("leading axes", Shape(leading_axes(view)));
}

void Comparison::own_tokens(const TensorView& view, Spread spread) {
    option("type", view.dtype());
    add(fmt::format("{} features", view.axes() > 0 ? view.size(-1) : 0));
    if (spread == Spread::replicated) {
        add(count_of_tokens(view), advice_on(spread));
    }
    const std::span<const std::int64_t> axes = leading_axes(view);
    option("further axes of tokens", Shape(axes.subspan(axes.empty() ? 0 : 1)));
}

void Comparison::own_tokens(const TensorView& view, const TokenSplit& split) {
    own_tokens(view, split.spread);
    if (split.spread == Spread::scattered && !split.total && !split.partition) {
        add(count_of_tokens(view), advice_on(split.spread));
    }
}

std::string Comparison::bytes_of(const TensorView& view) const {
    if (view.element_count() == 0 || view.location() != stream_.device().location() ||
        stream_.backend().is_capturing()) {
        return {};
    }
    std::vector<std::uint64_t> aligned(static_cast<std::size_t>(view.bytes()) / sizeof(std::uint64_t) + 1);
    copy_to_host(view, TensorView(aligned.data(), view.dtype(), view.shape(), Location{}), stream_);
    return {reinterpret_cast<const char*>(aligned.data()), static_cast<std::size_t>(view.bytes())};
}

void Comparison::same_values(std::string_view name, const TensorView& view, std::string_view advice) {
    if (!view) {
        presence(name, false);
        return;
    }
    add(fmt::format("{} as {}{}", name, view.dtype(), view.shape()), advice);
    add(fmt::format("values of {} with the digest {:x}", name, std::hash<std::string>()(bytes_of(view))),
        advice.empty() ? "every rank must hold the same ones" : advice);
}

void Comparison::distinct_tokens(const TensorView& x) {
    const std::string bytes = bytes_of(x);
    // One value throughout is a warm-up or padding, and no sign of a mistake.
    if (!bytes.empty() && !std::equal(bytes.begin() + size_of(x.dtype()), bytes.end(), bytes.begin())) {
        own_tokens_digest_ = std::hash<std::string>()(bytes);
    }
}

void Comparison::defer() const {
    constexpr std::size_t most_fields = 4096;  // The next meeting may never come.
    GroupState::DeferredCalls& deferred = group_.state().deferred_calls();
    deferred.names_digest = std::hash<std::string>()(fmt::format("{} {}", deferred.names_digest, operation_));
    if (deferred.fields.size() < most_fields) {
        deferred.fields.insert(deferred.fields.end(), fields_.begin(), fields_.end());
    }
}

void Comparison::meet(std::string_view refusal) const {
    const GroupState::DeferredCalls deferred = std::exchange(group_.state().deferred_calls(), {});
    CallSummary mine{digest_of(fields_), own_tokens_digest_, deferred.names_digest,
                     digest_of(deferred.fields)};
    refusal.copy(mine.refusal.data(), mine.refusal.size() - 1);
    const std::vector<CallSummary> all = group_.state().gather_values(operation_, mine);
    const auto all_share = [&](std::uint64_t CallSummary::* digest) {
        return std::ranges::all_of(all,
                                   [&](const CallSummary& each) { return each.*digest == mine.*digest; });
    };
    if (!all_share(&CallSummary::fields_digest)) {
        name_first_difference(fields_);
    }
    if (all_share(&CallSummary::deferred_names_digest) && !all_share(&CallSummary::deferred_fields_digest)) {
        name_first_difference(deferred.fields);
    }
    if (!refusal.empty()) {
        return;
    }

    const Check check(operation_, group_.device());
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
        check.that(all[rank].refusal[0] == 0, "the group's rank {} refused its arguments: {}", rank,
                   all[rank].refusal.data());
    }
    for (const FeatureShard& shard : shards_) {
        check_coverage(shard);
    }
    check.that(
        own_tokens_digest_ == 0 || !all_share(&CallSummary::own_tokens_digest),
        "all {} ranks pass the same x, but sequence_parallel says that each holds its own tokens, so "
        "gradients would count every token {} times. Set sequence_parallel to false, or pass each rank's "
        "own rows. If the tokens do repeat, say so by passing token_partition",
        all.size(), all.size());
}

void Comparison::name_first_difference(const std::vector<Field>& fields) const {
    const GroupState::Call call(group_.state(), operation_, stream_);
    for (const Field& field : fields) {
        try {
            call.compare({field.text});
        } catch (const InvalidArgument& difference) {
            if (field.advice.empty()) {
                throw;
            }
            throw InvalidArgument(fmt::format("{} ({})", difference.what(), field.advice));
        }
    }
    call.compare({"nothing more"});
}

void Comparison::check_coverage(const FeatureShard& shard) const {
    const Check check(operation_, group_.device());
    const std::vector<Range> ranges = group_.state().gather_values(operation_, shard.own);
    std::vector<std::size_t> ranks(ranges.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::erase_if(ranks, [&](std::size_t rank) { return ranges[rank].empty(); });
    std::ranges::stable_sort(ranks, {}, [&](std::size_t rank) { return ranges[rank].begin; });

    std::int64_t covered = 0;
    std::size_t previous = 0;
    const auto check_reaches = [&](std::int64_t next) {
        check.that(covered == next, "the ranks' features{} must cover each of {} once, but no rank holds {}",
                   shard.place, shard.total, Range{covered, next});
    };
    for (const std::size_t rank : ranks) {
        check.that(
            ranges[rank].begin >= covered,
            "the ranks' features{} must cover each of {} once, but rank {} holds {} and rank {} holds {}",
            shard.place, shard.total, previous, ranges[previous], rank, ranges[rank]);
        check_reaches(ranges[rank].begin);
        covered = ranges[rank].end;
        previous = rank;
    }
    check_reaches(shard.total);
}

}  // namespace weft::detail

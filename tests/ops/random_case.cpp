#include "ops/random_case.hpp"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "ops/pipeline/peer_support.hpp"
#include "support/hold_up.hpp"
#include "support/unsteady_stream.hpp"

namespace weft::test {
namespace {

std::uint64_t from_environment(const char* name) {
    const char* text = std::getenv(name);
    return text != nullptr ? std::stoull(text) : 1;
}

/// The world, and each way to cut it in two. On GPUs a cut takes seconds, so the world size is all that
/// varies.
std::vector<Group> groups_of_every_size() {
    std::vector<Group> groups{world()};
    for (int cut = 1; 2 * cut <= world().size() && world().size() > 2 && !on_gpu(); ++cut) {
        groups.push_back(world().split(world().rank() < cut ? 0 : 1, -world().rank()));
    }
    return groups;
}

}  // namespace

RandomCase::RandomCase(std::uint64_t seed, const std::vector<Group>& groups)
    : shared_(seed),
      own_(shared_() + static_cast<std::uint64_t>(world().rank())),
      groups_(groups),
      group_(among(groups)),
      stream_(make_unsteady_stream(device(), own_())),
      side_stream_(device().make_stream()) {}

std::int64_t RandomCase::between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(shared_() % static_cast<std::uint64_t>(high - low + 1));
}

std::int64_t RandomCase::size(std::int64_t most) {
    if (one_in(8)) {
        return between(0, 1);
    }
    return one_in(3) ? 8 * between(1, most / 8) : between(2, most);
}

Partition RandomCase::partition(std::int64_t most) {
    std::vector<std::int64_t> sizes(group_.size(), size(most));
    if (coin()) {
        std::ranges::generate(sizes, [&] { return size(most); });
    }
    return Partition::from_sizes(sizes);
}

Layout RandomCase::layout() {
    if (coin()) {
        return {};
    }
    return {.column_major = one_in(3),
            .padding = among({0, 1, 8}),
            .step = one_in(4) ? 2 : 1,
            .offset = among({0, 1, 8})};
}

Layout RandomCase::own_layout() {
    std::vector<Layout> layouts(group_.size());
    std::ranges::generate(layouts, [&] { return layout(); });
    return layouts[group_.rank()];
}

void RandomCase::maybe_hold_up(Stream& stream) {
    if (own_() % 2 == 0) {
        hold_up(stream, std::chrono::microseconds(own_() % 4000));
    }
}

void RandomCase::delay(const Group& group) {
    maybe_hold_up(stream_);
    if (coin()) {
        maybe_hold_up(side_stream_);
        group.barrier(side_stream_);  // The group's later calls queue behind it.
    }
    if (const auto& memory = group.state().peer_memory()) {
        maybe_hold_up(memory->lane());
    }
}

GuardedTensor RandomCase::late_input(const Matrix& values, DType dtype, const Layout& layout) {
    const Tensor early = upload(values, dtype, stream_);
    GuardedTensor late(values.shape(), dtype, stream_, layout);
    delay();
    copy(early, late, stream_);
    return late;
}

void for_random_cases(int count, const std::function<void(RandomCase&)>& check) {
    const std::vector<Group> groups = groups_of_every_size();
    const auto ranks = static_cast<std::uint64_t>(world().size());
    const std::uint64_t seed = from_environment("WEFT_TEST_SEED");
    std::uint64_t cases = static_cast<std::uint64_t>(count) * from_environment("WEFT_TEST_ROUNDS");
    if (context().shares_gpus()) {
        cases = std::max<std::uint64_t>(cases / (ranks * ranks), 2);
    }
    for (std::uint64_t index = 0; index < cases; ++index) {
        RandomCase random((seed << 40) + (ranks << 32) + index, groups);
        INFO("case " << index << " of seed " << seed << ", on " << random.group().size() << " rank(s)");
        check(random);
    }
}

}  // namespace weft::test

// How calls on different groups are ordered. Only NCCL needs that, so on the CPU these tests turn it on.

#include <future>

#include <weft/fill.hpp>

#include "comm/fixtures.hpp"
#include "group_state.hpp"
#include "support/hold_up.hpp"

namespace weft::test {
namespace {

using namespace std::chrono_literals;

/// Two groups of all ranks, each with a stream and one value, that have made their connections.
struct TwoGroups {
    explicit TwoGroups(DeviceKind kind) : job(spare_context(kind)) {
        if (kind == DeviceKind::cpu) {
            first.state().roster()->job->group_order().apply_to(kind);
        }
        sum_over(first, 1, first_stream);
        sum_over(second, 1, second_stream);
    }

    Context job;
    Group first = job.world();
    Group second = first.split(0);
    Stream first_stream = job.device().make_stream();
    Stream second_stream = job.device().make_stream();
    Tensor value = tensor_of({1}, DType::f64, first_stream);
};

}  // namespace

TEST_CASE("A thread's calls on different groups run in the order that it makes them", "[comm][order]") {
    WEFT_SKIP_UNLESS(world().size() > 1 && (!on_gpu() || world().size() == 2), "needs two ranks");
    TwoGroups two(device().kind());
    hold_up(two.first_stream, 50ms);
    fill(two.value, 2, two.first_stream);
    const Pending late = two.first.all_reduce_async(two.value, two.value, two.first_stream);
    two.second.all_reduce(two.value, two.value, two.second_stream);
    CHECK(read(two.value, two.second_stream) == Values(1, 2 * world().size() * world().size()));
}

TEST_CASE("A receive that is posted early holds back no other group", "[comm][order]") {
    WEFT_SKIP_UNLESS(world().size() > 1, "needs two ranks");
    TwoGroups two(DeviceKind::cpu);
    const int rank = world().rank();
    Pending early = rank == 0 ? two.first.receive_async(two.value, 1, two.first_stream) : Pending();
    const double sum = sum_over(two.second, 3, two.second_stream);
    if (rank == 1) {
        write(two.value, {sum}, two.first_stream);
        two.first.send(two.value, 0, two.first_stream);
    }
    early.wait(two.first_stream);
    CHECK(read(two.value, two.first_stream) == Values(1, rank < 2 ? 3 * world().size() : 1));
}

TEST_CASE("Threads may reach their groups in another order on each rank", "[comm][order]") {
    WEFT_SKIP_UNLESS(world().size() > 1, "needs two ranks");
    TwoGroups two(DeviceKind::cpu);
    const Tensor other = tensor_of({2}, DType::f64, two.second_stream);
    const auto sum_first = [&] { two.first.all_reduce(two.value, two.value, two.first_stream); };
    const auto sum_second = [&] {
        std::async(std::launch::async, [&] { two.second.all_reduce(other, other, two.second_stream); }).get();
    };
    if (world().rank() == 0) {
        sum_first();
        sum_second();
    } else {
        sum_second();
        sum_first();
    }
    CHECK(read(two.value, two.first_stream) == Values(1, world().size()));
    CHECK(read(other, two.second_stream) == Values(1, 2 * world().size()));
}

}  // namespace weft::test

#include "comm/fixtures.hpp"

namespace weft::test {

TEST_CASE("Nothing crosses between the groups of a split", "[comm]") {
    const int rank = world().rank();
    const Group group = world().split(rank % 2 == 0 ? -7 : 3);
    double expected = 0;
    int members = 0;
    for (int member = rank % 2; member < world().size(); member += 2) {
        expected += member + 1;
        ++members;
    }
    CHECK(group.size() == members);
    CHECK(group.rank() == rank / 2);
    CHECK(group.device() == device());

    for (const Device& each : transport_devices()) {
        Stream stream = each.make_stream();
        const Tensor everyone = tensor_of({1}, DType::f32, stream);
        Pending beside = world().all_reduce_async(everyone, everyone, stream);
        CHECK(sum_over(group, rank + 1, stream) == expected);
        beside.wait(stream);
        CHECK(read(everyone, stream) == Values(1, world().size()));
    }
}

TEST_CASE("A subgroup takes its ranks in the order given", "[comm]") {
    std::vector<int> ranks;  // Backwards, and without rank 0 if that leaves two.
    for (int rank = world().size() - 1; rank >= (world().size() > 2 ? 1 : 0); --rank) {
        ranks.push_back(rank);
    }
    const std::optional<Group> group = world().subgroup(ranks);
    CHECK(group.has_value() == (world().rank() >= ranks.back()));
    if (group) {
        CHECK(ranks.at(group->rank()) == world().rank());
        for (const Device& each : transport_devices()) {
            Stream stream = each.make_stream();
            const Tensor mine = tensor_of(Values(1, world().rank()), DType::i32, stream);
            const Tensor all({group->size()}, DType::i32, stream);
            group->all_gather(mine, all, stream);
            CHECK(read(all, stream) == Values(ranks.begin(), ranks.end()));
            group->broadcast(mine, 0, stream);
            CHECK(read(mine, stream) == Values(1, ranks.front()));
        }
    }
    CHECK_FALSE(world().subgroup({}).has_value());
}

TEST_CASE("Host groups nest, and those of the same ranks keep their messages apart", "[comm]") {
    const Context job = spare_context(DeviceKind::cpu);
    const int rank = job.world().rank();
    const int ranks = job.world().size();
    const Group reversed = job.world().split(0, -rank);
    const Group restored = reversed.split(0, rank);
    CHECK(reversed.rank() == ranks - 1 - rank);
    CHECK(restored.rank() == rank);

    Stream stream = job.device().make_stream();
    const Tensor ones = tensor_of({1}, DType::f32, stream);
    const Tensor tens = tensor_of({10}, DType::f32, stream);
    // Odd ranks start them in the other order.
    const bool swaps = rank % 2 != 0;
    Pending first =
        (swaps ? restored : reversed).all_reduce_async(swaps ? tens : ones, swaps ? tens : ones, stream);
    (swaps ? reversed : restored).all_reduce(swaps ? ones : tens, swaps ? ones : tens, stream);
    first.wait(stream);
    CHECK(read(ones, stream) == Values(1, ranks));
    CHECK(read(tens, stream) == Values(1, 10.0 * ranks));
}

}  // namespace weft::test

#include <cstdint>
#include <limits>
#include <vector>

#include <weft/error.hpp>
#include <weft/partition.hpp>

#include "support/catch.hpp"

namespace weft::test {
namespace {

using Sizes = std::vector<std::int64_t>;

Sizes sizes_of(const Partition& partition) {
    Sizes sizes;
    for (int part = 0; part < partition.parts(); ++part) {
        sizes.push_back(partition.size(part));
    }
    return sizes;
}

}  // namespace

TEST_CASE("A balanced partition gives the units left over to the lower ranks", "[comm]") {
    CHECK(sizes_of(Partition::balanced(97, 4)) == Sizes{25, 24, 24, 24});
    CHECK(sizes_of(Partition::balanced(32, 3, 8)) == Sizes{16, 8, 8});
    CHECK(sizes_of(Partition::balanced(16, 3, 8)) == Sizes{8, 8, 0});
    CHECK(sizes_of(Partition::balanced(0, 2)) == Sizes{0, 0});
    CHECK(Partition::balanced(97, 4).range(2) == Range{49, 73});
    CHECK(Partition::balanced(97, 4).largest_size() == 25);
    CHECK(Partition::balanced(96, 4).is_even());
    CHECK_FALSE(Partition::balanced(97, 4).is_even());
    CHECK(Partition::balanced(4, 2) == Partition::from_sizes(Sizes{2, 2}));
}

TEST_CASE("A partition refuses sizes that make no sense", "[comm]") {
    CHECK_THROWS_NAMING(Partition::balanced(30, 2, 8), InvalidArgument, "multiple_of", "8", "30");
    CHECK_THROWS_NAMING(Partition::balanced(8, 2, 0), InvalidArgument, "multiple_of", "positive");
    CHECK_THROWS_NAMING(Partition::balanced(-1, 2), InvalidArgument, "negative");
    CHECK_THROWS_NAMING(Partition::balanced(8, 0), InvalidArgument, "at least one part");
    CHECK_THROWS_NAMING(Partition::from_sizes({}), InvalidArgument, "at least one part");
    CHECK_THROWS_NAMING(Partition::from_sizes(Sizes{1, -2}), InvalidArgument, "part 1", "-2");
    CHECK_THROWS_NAMING(Partition::from_sizes(Sizes{1, std::numeric_limits<std::int64_t>::max()}),
                        InvalidArgument, "overflows");
    CHECK_THROWS_NAMING(Partition::balanced(8, 2).range(2), InvalidArgument, "no part 2");
}

}  // namespace weft::test

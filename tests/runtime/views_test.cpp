// Shapes, shards, views and the checks on them. None of it touches a device.

#include <array>
#include <set>
#include <vector>

#include <weft/error.hpp>
#include <weft/shard.hpp>
#include <weft/tensor.hpp>

#include "check.hpp"
#include "support/catch.hpp"

namespace weft::test {
namespace {

std::array<float, 64> memory;

TensorView view_of(const Shape& shape) {
    return {memory.data(), DType::f32, shape, Location{}};
}

/// Where each element lies in `memory`, in row-major order.
std::vector<std::int64_t> places(const TensorView& view) {
    std::vector<std::int64_t> result{static_cast<const float*>(view.data()) - memory.data()};
    for (int axis = 0; axis < view.axes(); ++axis) {
        std::vector<std::int64_t> finer;
        for (const std::int64_t start : result) {
            for (std::int64_t i = 0; i < view.size(axis); ++i) {
                finer.push_back(start + i * view.stride(axis));
            }
        }
        result = finer;
    }
    return result;
}

}  // namespace

TEST_CASE("a shape counts its elements and finds its axes", "[runtime]") {
    const Shape shape{2, 3, 4};
    CHECK(shape.axes() == 3);
    CHECK(shape[-1] == 4);
    CHECK(shape.element_count() == 24);
    CHECK(to_string(shape.with(-2, 7)) == "[2, 7, 4]");
    CHECK(to_string(contiguous_strides(shape)) == "[12, 4, 1]");
    CHECK(Shape().element_count() == 1);
    CHECK(Shape{5, 0}.element_count() == 0);
    CHECK(Shape{1 << 20, 1 << 20}.element_count() == std::int64_t{1} << 40);
    CHECK(Shape{2, 0} != Shape{2});
}

TEST_CASE("a shape refuses what it cannot hold", "[runtime]") {
    constexpr std::int64_t huge = std::int64_t{1} << 40;
    CHECK_THROWS_NAMING((Shape{2, 3}[2]), InvalidArgument, "[2, 3]", "axis 2");
    CHECK_THROWS_NAMING((Shape{2, 3}[-3]), InvalidArgument, "axis -3");
    CHECK_THROWS_NAMING((Shape{2, -3}.element_count()), InvalidArgument, "negative");
    CHECK_THROWS_NAMING((Shape{huge, huge}.element_count()), InvalidArgument, "overflow");
    CHECK_THROWS_NAMING((Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}), InvalidArgument, "9", "8");
    CHECK_THROWS_NAMING((Shape{1, 1, 1, 1, 1, 1, 1, 1}.push_back(1)), InvalidArgument, "8");
}

TEST_CASE("a shard describes one part of a tensor", "[runtime]") {
    CHECK(Shard::whole({4, 6}).local_shape() == Shape{4, 6});
    Shard shard = Shard::along({4, 6}, -1, {2, 5});
    shard.replicas = 2;
    CHECK(shard.local_shape() == Shape{4, 3});
    CHECK(shard.transposed() == Shard{.global_shape = {6, 4}, .ranges = {{2, 5}, {0, 4}}, .replicas = 2});
    CHECK(Shard::along({4, 6}, 0, {4, 4}).local_shape() == Shape{0, 6});
    CHECK_THROWS_NAMING(Shard::along({4, 6}, 0, {2, 5}).local_shape(), InvalidArgument, "[2, 5)", "[4, 6]");
    CHECK_THROWS_NAMING(Shard::along({4, 6}, 2, {0, 1}), InvalidArgument, "axis 2");
    CHECK_THROWS_NAMING((Shard{{4, 6}, {{0, 4}}}.local_shape()), InvalidArgument, "[4, 6]");
}

TEST_CASE("views address the right elements", "[runtime]") {
    using Places = std::vector<std::int64_t>;
    const TensorView matrix = view_of({3, 4});
    CHECK(matrix.is_contiguous());
    CHECK(matrix.bytes() == 48);
    CHECK(to_string(matrix) == "f32[3, 4] on cpu");
    CHECK(places(matrix.rows({1, 2})) == Places{4, 5, 6, 7});
    CHECK(matrix.rows({1, 3}).is_contiguous());
    CHECK(places(matrix.columns({1, 3})) == Places{1, 2, 5, 6, 9, 10});
    CHECK_FALSE(matrix.columns({1, 3}).is_contiguous());
    CHECK(places(matrix.rows({0, 2}).transposed()) == Places{0, 4, 1, 5, 2, 6, 3, 7});
    CHECK(places(matrix.columns({2, 3}).broadcast_to({3, 2})) == Places{2, 2, 6, 6, 10, 10});
    CHECK(places(view_of({2}).broadcast_to({2, 2})) == Places{0, 1, 0, 1});
    CHECK(view_of({2, 3, 4}).as_matrix().shape() == Shape{6, 4});
    CHECK(view_of({2, 0, 4}).as_matrix().shape() == Shape{0, 4});
    CHECK(view_of({2, 3, 0}).as_matrix().shape() == Shape{6, 0});
}

TEST_CASE("reshaping keeps the order of elements, or refuses", "[runtime]") {
    const TensorView gapped = view_of({2, 3, 8}).columns({2, 6});
    for (const Shape& shape : {Shape{6, 4}, Shape{3, 2, 4}, Shape{6, 2, 2}, Shape{1, 6, 1, 4, 1}}) {
        INFO(to_string(shape));
        CHECK(places(gapped.reshaped(shape)) == places(gapped));
    }
    CHECK_THROWS_NAMING(gapped.reshaped({24}), InvalidArgument, "without a copy");
    CHECK_THROWS_NAMING(gapped.reshaped({4, 6}), InvalidArgument, "without a copy");
    CHECK_THROWS_NAMING(gapped.reshaped({5, 5}), InvalidArgument, "[2, 3, 4]", "[5, 5]");
    CHECK_THROWS_NAMING(view_of({2, 4, 3}).slice(1, {0, 3}).as_matrix(), InvalidArgument, "without a copy");
}

TEST_CASE("an absent view differs from an empty one, and stays absent", "[runtime]") {
    const TensorView absent;
    CHECK(absent.element_count() == 0);
    for (const TensorView& view : {absent, absent.rows({0, 1}), absent.transposed(), absent.reshaped({3}),
                                   absent.as_matrix(), absent.broadcast_to({2, 2})}) {
        CHECK_FALSE(static_cast<bool>(view));
    }
    CHECK(static_cast<bool>(TensorView(nullptr, DType::f32, {0, 3}, Location{})));
}

TEST_CASE("views refuse bad arguments", "[runtime]") {
    const auto* misaligned = reinterpret_cast<const char*>(memory.data()) + 2;
    CHECK_THROWS_NAMING(TensorView(nullptr, DType::f32, {2}, Location{}), InvalidArgument, "null");
    CHECK_THROWS_NAMING(TensorView(misaligned, DType::f32, {2}, Location{}), InvalidArgument, "aligned");
    CHECK_THROWS_NAMING(TensorView(memory.data(), DType::f32, {2}, {-1}, Location{}), InvalidArgument,
                        "negative");
    CHECK_THROWS_NAMING(TensorView(memory.data(), DType::f32, {2, 2}, {1}, Location{}), InvalidArgument,
                        "[1]");
    CHECK_THROWS_NAMING(view_of({3, 4}).rows({2, 4}), InvalidArgument, "[2, 4)", "[3, 4]");
    CHECK_THROWS_NAMING(view_of({3, 4}).rows({2, 1}), InvalidArgument, "[2, 1)");
    CHECK_THROWS_NAMING(view_of({3}).transposed(), InvalidArgument, "[3]");
    CHECK_THROWS_NAMING(view_of({3, 4}).broadcast_to({6, 4}), InvalidArgument, "[3, 4]", "[6, 4]");
}

TEST_CASE("overlap is exact for the blocks of one matrix", "[runtime]") {
    const TensorView matrix = view_of({3, 4});
    std::vector<TensorView> blocks;
    for (const Range rows : {Range{0, 1}, {0, 2}, {1, 2}, {1, 3}, {2, 3}, {0, 3}, {1, 1}}) {
        for (const Range columns : {Range{0, 1}, {0, 2}, {1, 3}, {2, 4}, {3, 4}, {0, 4}}) {
            blocks.push_back(matrix.rows(rows).columns(columns));
        }
    }
    int wrong = 0;
    for (const TensorView& first : blocks) {
        for (const TensorView& second : blocks) {
            std::set<std::int64_t> both;
            for (const TensorView& block : {first, second}) {
                const std::vector<std::int64_t> some = places(block);
                both.insert(some.begin(), some.end());
            }
            const bool share = std::ssize(both) < first.element_count() + second.element_count();
            wrong += detail::overlap(first, second) == share ? 0 : 1;
            wrong += detail::overlap(first.transposed(), second) == share ? 0 : 1;
        }
    }
    CHECK(wrong == 0);
    CHECK_FALSE(detail::overlap(matrix, TensorView()));
    CHECK(detail::overlap(matrix.rows({0, 1}), TensorView(&memory[3], DType::u8, {1}, Location{})));
}

TEST_CASE("same_view asks for the same elements in the same order", "[runtime]") {
    const TensorView square = view_of({4, 4});
    CHECK(detail::same_view(square, square.rows({0, 4})));
    CHECK_FALSE(detail::same_view(square, square.transposed()));
    CHECK_FALSE(detail::same_view(square, square.rows({0, 3})));
    CHECK_FALSE(detail::same_view(TensorView(), TensorView()));
}

TEST_CASE("messages name the operation, the rank and the values", "[runtime]") {
    const detail::Check check("step", Device::cpu({.rank = 2}));
    const TensorView x = view_of({3, 4});
    CHECK_THROWS_NAMING(check.shape("x", x, {3, 5}), InvalidArgument, "step (rank 2): x", "[3, 4]", "[3, 5]");
    CHECK_THROWS_NAMING(check.dtype("x", x, DType::bf16), InvalidArgument, "f32", "bf16");
    CHECK_THROWS_NAMING(check.input("x", {}), InvalidArgument, "x is missing");
    CHECK_THROWS_NAMING(check.output("y", x.rows({0, 1}).broadcast_to({2, 4})), InvalidArgument, "y",
                        "overlap");
    CHECK_THROWS_NAMING(check.apart("x", x, "y", x.rows({2, 3})), InvalidArgument, "x and y");
    CHECK_THROWS_NAMING(check.fail<Timeout>("after {} s", 5), Timeout, "after 5 s");
    CHECK(detail::Check("step", Device::cpu()).message("late") == "step: late");
}

}  // namespace weft::test

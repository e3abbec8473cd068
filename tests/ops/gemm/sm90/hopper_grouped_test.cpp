// The two Hopper kernels for grouped products, against each other and against the portable one.

#include <numeric>

#include <weft/copy.hpp>
#include <weft/fill.hpp>

#include "gemm/sm90/grouped/launch.hpp"
#include "ops/gemm/block_scaled_operands.hpp"
#include "ops/gemm/sm90/hopper_case.hpp"

namespace weft::test {
namespace {

using detail::Direction;
using detail::GroupedEpilogue;
using detail::GroupedOperand;
using detail::GroupedProduct;
using detail::MatrixRef;
using detail::StackedMatrix;

/// Groups of given loads, whose rows are gathered from a matrix of `stored` rows. Some name no row.
struct LoadedGroups {
    static constexpr std::int64_t stored = 300;

    LoadedGroups(const std::vector<std::int32_t>& loads, Stream& stream)
        : count(std::ssize(loads)), offsets({count + 1}, DType::i32, stream) {
        std::vector<std::int32_t> sums(loads.size() + 1);
        std::partial_sum(loads.begin(), loads.end(), sums.begin() + 1);
        copy_from_host(host_view(sums.data(), offsets.shape()), offsets, stream);
        rows = sums.back();
        const Matrix drawn = random_integers(1, rows, -1, stored, 9);
        const std::vector<std::int32_t> picked(drawn.values().begin(), drawn.values().end());
        order = Tensor({rows}, DType::i32, stream);
        copy_from_host(host_view(picked.data(), order.shape()), order, stream);
    }

    detail::Groups groups() const { return detail::Groups::from_offsets(offsets, rows); }

    std::int64_t count;
    std::int64_t rows = 0;
    Tensor offsets;
    Tensor order;
};

/// More items than pairs of blocks, with last tiles of each kind, an empty group and a heavy one.
std::vector<std::int32_t> uneven_loads() {
    std::vector<std::int32_t> loads{1, 0, 128, 129, 256, 257, 2400, 64, 385};
    loads.resize(40, 70);
    return loads;
}

Tensor random_tensor(const Shape& shape, DType dtype, std::uint64_t seed, Stream& stream, float scale = 1) {
    Tensor tensor(shape, dtype, stream);
    fill_normal(tensor, 0, scale, stream, {.seed = seed});
    return tensor;
}

/// Runs describe(results) on Hopper's kernels and on the portable one, and compares each of the results.
template <class Describe>
void check_against_portable(detail::sm90::Sm90Kernels& kernels,
                            const std::vector<std::pair<Shape, DType>>& results, const Tolerance& allowed,
                            Stream& stream, const Describe& describe) {
    std::vector<GuardedTensor> own;
    std::vector<GuardedTensor> portable;
    for (const auto& [shape, dtype] : results) {
        own.emplace_back(shape, dtype, stream, by_rows);
        portable.emplace_back(shape, dtype, stream, by_rows);
    }
    REQUIRE(kernels.run(describe(own), stream));
    detail::GroupedKernels::of(device()).run(describe(portable), stream);
    for (std::size_t result = 0; result < own.size(); ++result) {
        CAPTURE(result);
        CHECK(matches(own[result], download(portable[result], stream), allowed, stream));
    }
}

}  // namespace

TEST_CASE("a group's rows have the same bits among few rows as among many", "[gpu][hopper][grouped]") {
    Stream stream = stream_on_hopper();
    detail::sm90::Sm90Kernels kernels(device());
    const LoadedGroups loads(uneven_loads(), stream);
    for (const DType dtype : half_types) {
        const Tensor x = random_tensor({LoadedGroups::stored, 328}, dtype, 1, stream);
        const Tensor up = random_tensor({loads.count, 328, 328}, dtype, 2, stream, 0.05F);
        const Tensor gate = random_tensor(up.shape(), dtype, 3, stream, 0.05F);
        const Tensor bias = random_tensor({loads.count, 328}, DType::f32, 4, stream);
        for (const auto kind : {GroupedEpilogue::Kind::linear, GroupedEpilogue::Kind::activation}) {
            const auto product = [&](const TensorView& d) {
                return GroupedProduct::by_rows(
                    loads.groups(), dtype, GroupedOperand::gathered(x, loads.order), Direction::forward, {up},
                    {gate}, {.kind = kind, .d = StackedMatrix(d), .bias = MatrixRef(bias)});
            };
            const GuardedTensor tiled({loads.rows, 328}, dtype, stream, by_rows);
            const GuardedTensor streamed({loads.rows, 328}, dtype, stream, by_rows);
            REQUIRE(kernels.run(product(tiled), stream));
            REQUIRE(stream_groups(product(streamed), kernels.limits(), stream));
            CHECK(matches(streamed, download(tiled, stream), exact, stream));
            check_against_portable(kernels, {{tiled.shape(), dtype}}, tolerance(dtype, 6).at_scale(1), stream,
                                   [&](const auto& results) { return product(results[0]); });
        }
    }
}

TEST_CASE("the backward products of experts match the portable kernel's", "[gpu][hopper][grouped]") {
    Stream stream = stream_on_hopper();
    detail::sm90::Sm90Kernels kernels(device());
    const LoadedGroups loads(uneven_loads(), stream);
    constexpr std::int64_t width = 136;
    constexpr std::int64_t hidden = 328;
    for (const DType dtype : half_types) {
        const Tolerance allowed = tolerance(dtype, 3).at_scale(1);
        const Tensor dy = random_tensor({LoadedGroups::stored, width}, dtype, 1, stream);
        const Tensor down = random_tensor({loads.count, width, hidden}, dtype, 2, stream, 0.1F);
        const Tensor z = random_tensor({loads.rows, hidden}, dtype, 3, stream);
        const Tensor g = random_tensor(z.shape(), dtype, 4, stream);
        const Tensor row_weights = random_tensor({loads.rows, 1}, DType::f32, 5, stream);
        const GroupedOperand gathered = GroupedOperand::gathered(dy, loads.order);
        for (const detail::ExpertActivation& activation :
             {detail::ExpertActivation(Activation::swiglu, std::nullopt),
              {Activation::swiglu, SwigluClamp{.limit = 1.25F}},
              {Activation::gelu, std::nullopt}}) {
            const bool gated = is_gated(activation.kind);
            std::vector<std::pair<Shape, DType>> results(gated ? 4 : 3, {z.shape(), dtype});
            results[0] = {{loads.rows, 3}, DType::f32};
            check_against_portable(kernels, results, allowed, stream, [&](const auto& to) {
                return GroupedProduct::by_rows(loads.groups(), dtype, gathered, Direction::backward, {down},
                                               {},
                                               {.kind = GroupedEpilogue::Kind::gradient,
                                                .activation = activation,
                                                .d = StackedMatrix(to[1]),
                                                .z = MatrixRef(z),
                                                .g = gated ? MatrixRef(g) : MatrixRef(),
                                                .row_weights = MatrixRef(row_weights),
                                                .gate_gradient = gated ? MatrixRef(to[3]) : MatrixRef(),
                                                .weighted_output = MatrixRef(to[2]),
                                                .weight_gradient_parts = MatrixRef(to[0])});
            });
        }

        const Tensor up = random_tensor({loads.count, hidden, width}, dtype, 6, stream, 0.05F);
        const Tensor gate = random_tensor(up.shape(), dtype, 7, stream, 0.05F);
        check_against_portable(kernels, {{{loads.rows, width}, dtype}}, allowed, stream, [&](const auto& to) {
            GroupedProduct product =
                GroupedProduct::by_rows(loads.groups(), dtype, GroupedOperand::gathered(z),
                                        Direction::backward, {up}, {gate}, {.d = StackedMatrix(to[0])});
            product.add_term(GroupedOperand::gathered(g));
            return product;
        });

        const GroupedOperand in_order = GroupedOperand::gathered(z);
        const auto check_along_k = [&](const GroupedOperand& a, const GroupedOperand& b, std::int64_t m,
                                       std::int64_t n) {
            for (const DType result : {dtype, DType::f32}) {
                CAPTURE(m, n, to_string(result));
                check_against_portable(kernels, {{{loads.count, m, n}, result}}, tolerance(result, 3), stream,
                                       [&](const auto& to) {
                                           return GroupedProduct::along_k(loads.groups(), dtype, a, b, to[0],
                                                                          false);
                                       });
            }
        };
        check_along_k(gathered, in_order, width, hidden);
        check_along_k(in_order, gathered, hidden, width);
        check_along_k(in_order, GroupedOperand::gathered(g), hidden, hidden);
    }
}

TEST_CASE("quantised experts match the portable kernel's at every height",
          "[gpu][hopper][grouped][quantized]") {
    Stream stream = stream_on_hopper();
    detail::sm90::Sm90Kernels kernels(device());
    constexpr std::int64_t experts = 5;
    constexpr std::int64_t width = 1216;
    constexpr std::int64_t hidden = 256;
    std::size_t turn = 0;
    for (const char* name : {"fp8-block", "int4", "mxfp4"}) {
        for (const int mean : {2, 14, 30, 45, 60, 80, 200}) {
            const DType dtype = half_types[turn++ % 2];
            CAPTURE(name, mean, to_string(dtype));
            const LoadedGroups loads({1, 0, 3 * mean, mean, mean - 1}, stream);
            const Tensor x = random_tensor({LoadedGroups::stored, width}, dtype, 1, stream);
            const StoredWeight stored(
                RandomWeight(weight_format(name), {experts * hidden, width}, dtype, 2).stored, stream);
            const auto stacked = [&](const TensorView& matrix) {
                return matrix ? matrix.reshaped({experts, matrix.size(0) / experts, matrix.size(1)}) : matrix;
            };
            const detail::StackedWeight weight{stacked(stored.values), stored.format, stacked(stored.scales),
                                               stacked(stored.zero_points)};
            check_against_portable(kernels, {{{loads.rows, hidden}, dtype}}, tolerance(dtype, 3).at_scale(1),
                                   stream, [&](const auto& to) {
                                       return GroupedProduct::by_rows(
                                           loads.groups(), dtype, GroupedOperand::gathered(x, loads.order),
                                           Direction::forward, weight, {}, {.d = StackedMatrix(to[0])});
                                   });
        }
    }
}

}  // namespace weft::test

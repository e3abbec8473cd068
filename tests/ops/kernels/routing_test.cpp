#include <algorithm>
#include <random>
#include <vector>

#include "kernels/routing/kernels.hpp"
#include "reference/compare.hpp"
#include "support/catch.hpp"
#include "support/environment.hpp"
#include "support/turns.hpp"

namespace weft::test {
namespace {

struct SortCase {
    int tokens;
    int top_k;
    int experts;
    Range held;
};

/// Half of the slots name one expert, and some name none.
Matrix skewed_ids(const SortCase& c) {
    Matrix ids(c.tokens, c.top_k);
    std::mt19937 random(c.tokens);
    for (double& id : ids.values()) {
        id = random() % 2 == 0 ? c.experts / 2 : static_cast<int>(random() % (c.experts + 1)) - 1;
    }
    return ids;
}

void check_sort(const SortCase& c) {
    CAPTURE(c.tokens, c.top_k, c.experts, c.held.begin, c.held.end);
    const Matrix ids = skewed_ids(c);
    const Matrix weights = random_matrix(c.tokens, c.top_k, DType::f32, 1);
    Matrix loads(1, c.experts);
    Matrix rows(c.tokens, c.top_k, -1);
    std::vector<std::vector<int>> slots_of(c.experts);
    for (int slot = 0; slot < c.tokens * c.top_k; ++slot) {
        if (const auto id = static_cast<int>(ids.values()[slot]); id >= 0) {
            slots_of[id].push_back(slot);
            ++loads.values()[id];
        }
    }
    Matrix offsets(1, c.held.size() + 1);
    std::vector<int> order;
    for (std::int64_t index = 0; index < c.held.size(); ++index) {
        const std::vector<int>& slots = slots_of[c.held.begin + index];
        order.insert(order.end(), slots.begin(), slots.end());
        offsets.values()[index + 1] = static_cast<double>(order.size());
    }
    Matrix row_tokens(1, std::ssize(order));
    Matrix row_weights(1, std::ssize(order));
    for (int row = 0; row < std::ssize(order); ++row) {
        const int token = order[row] / c.top_k;
        rows.values()[order[row]] = row;
        row_tokens.values()[row] = token;
        row_weights.values()[row] = weights.values()[order[row]];
    }

    Stream stream = device().make_stream();
    const GuardedTensor given_ids(ids, DType::i32, stream, {.padding = 3});
    const GuardedTensor given_weights(weights, DType::f32, stream, {.padding = 1});
    const GuardedTensor found_loads(loads.shape(), DType::i32, stream);
    const GuardedTensor found_offsets(offsets.shape(), DType::i32, stream);
    const GuardedTensor found_rows(rows.shape(), DType::i32, stream);
    const GuardedTensor found_tokens(row_tokens.shape(), DType::i32, stream);
    const GuardedTensor found_weights(row_weights.shape(), DType::f32, stream);
    detail::RoutingKernels::of(device()).sort({.ids = detail::Slots(given_ids),
                                               .weights = detail::MatrixRef(given_weights),
                                               .tokens = c.tokens,
                                               .top_k = c.top_k,
                                               .experts = c.experts,
                                               .held = c.held,
                                               .loads = static_cast<std::int32_t*>(found_loads.data()),
                                               .offsets = static_cast<std::int32_t*>(found_offsets.data()),
                                               .rows = detail::Slots(found_rows),
                                               .row_tokens = static_cast<std::int32_t*>(found_tokens.data()),
                                               .row_weights = static_cast<float*>(found_weights.data())},
                                              stream);
    CHECK(matches(found_loads, loads, exact, stream));
    CHECK(matches(found_offsets, offsets, exact, stream));
    CHECK(matches(found_rows, rows, exact, stream));
    CHECK(matches(found_tokens, row_tokens, exact, stream));
    CHECK(matches(found_weights, row_weights, exact, stream));
}

TEST_CASE("Both sorts by expert are stable", "[moe][routing]") {
    for (const SortCase& c : std::vector<SortCase>{{0, 2, 8, {0, 8}},
                                                   {7, 3, 5, {2, 4}},
                                                   {16, 8, 128, {0, 128}},
                                                   {64, 8, 1024, {500, 1024}},  // The largest for one block.
                                                   {9, 2, 3, {3, 3}},
                                                   {0, 2, 1025, {0, 40}},
                                                   {5, 2, 1025, {0, 1025}},
                                                   {171, 3, 5, {5, 5}},
                                                   {100, 35, 70, {33, 70}},
                                                   {4099, 8, 128, {0, 128}}}) {
        if (my_turn()) {
            check_sort(c);
        }
    }
}

TEST_CASE("A router's logits are right, and have the same bits at any strides", "[moe][routing]") {
    struct LogitCase {
        std::int64_t tokens;
        std::int64_t experts;
        std::int64_t features;
        DType dtype;
        DType router_dtype;
    };
    Stream stream = device().make_stream();
    for (const LogitCase& c : std::vector<LogitCase>{{16, 128, 2048, DType::bf16, DType::bf16},
                                                     {5, 9, 7168, DType::bf16, DType::f32},
                                                     {1, 1, 264, DType::f16, DType::f16},
                                                     {7, 6, 8, DType::f16, DType::f32},
                                                     {6, 7, 520, DType::f32, DType::f32},
                                                     {9, 3, 301, DType::bf16, DType::bf16},
                                                     {1000, 70, 24, DType::bf16, DType::bf16}}) {
        if (!my_turn()) {
            continue;
        }
        CAPTURE(c.tokens, c.experts, c.features);
        const Matrix x = random_matrix(c.tokens, c.features, c.dtype, 1);
        const Matrix weight = random_matrix(c.experts, c.features, c.router_dtype, 2);
        const Matrix bias = random_matrix(1, c.experts, c.router_dtype, 3);
        const auto logits_in = [&](const Layout& layout) {
            const GuardedTensor logits({c.tokens, c.experts}, DType::f32, stream, {.padding = 1});
            detail::RoutingKernels::of(device()).compute(
                {GuardedTensor(x, c.dtype, stream, layout),
                 GuardedTensor(weight, c.router_dtype, stream, layout),
                 upload_vector(bias, c.router_dtype, stream), logits},
                stream);
            CHECK(matches(logits, matmul(x, weight.transposed()) + bias, tolerance(DType::f32), stream));
            return download(logits, stream);
        };
        CHECK(matches(logits_in({.column_major = true, .offset = 1}), logits_in({}), exact));
    }
}

}  // namespace
}  // namespace weft::test

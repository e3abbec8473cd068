#pragma once

// A warp's 16 rows of a matrix, laid out in its registers as tensor cores want them.
//
// A lane holds two rows: lane / 4, and the one 8 below. In each it holds two of every eight columns, from
// column lane % 4 * 2 on. So four neighbouring lanes, a quad, share a row.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels.cuh"
#include "ptx.cuh"

namespace llama {

constexpr unsigned all_lanes = 0xffffffff;
constexpr int warp_rows = 16;

/// Calls run(size), with the head size as a constant.
template <class Run>
void with_head_size(const Qkv& qkv, const Run& run) {
    if (qkv.keys.size(3) == 64) {
        run(std::integral_constant<int, 64>());
    } else if (qkv.keys.size(3) == 96) {
        run(std::integral_constant<int, 96>());
    } else {
        run(std::integral_constant<int, 128>());
    }
}

/// 1 / sqrt(head size)
template <int size>
constexpr float score_scale = size == 64 ? 0.125F : (size == 96 ? 0.102062073F : 0.0883883476F);
/// The same for powers of two, which cost one instruction, instead of powers of e.
template <int size>
constexpr float exponent_scale = score_scale<size> * 1.44269504F;

__device__ __forceinline__ int lane() {
    return static_cast<int>(threadIdx.x % 32);
}
/// The matrix's row for the lane's r-th, and likewise its column.
__device__ __forceinline__ int row_of(int r) {
    return r * 8 + lane() / 4;
}
__device__ __forceinline__ int column_of(int c) {
    return c / 2 * 8 + lane() % 4 * 2 + c % 2;
}

__device__ __forceinline__ float quad_sum(float value) {
    value += __shfl_xor_sync(all_lanes, value, 1);
    return value + __shfl_xor_sync(all_lanes, value, 2);
}
__device__ __forceinline__ float quad_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(all_lanes, value, 1));
    return fmaxf(value, __shfl_xor_sync(all_lanes, value, 2));
}

/// Calls visit(i) for each i below `count`, unrolled, so that the arrays that i indexes stay in registers.
template <int count, class Visit>
__device__ __forceinline__ void unrolled(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
        visit(i);
    }
}
template <int outer, int inner, class Visit>
__device__ __forceinline__ void unrolled(const Visit& visit) {
    unrolled<outer * inner>([&](int i) { visit(i / inner, i % inner); });
}

/// bf16, as pairs.
template <int columns>
struct Operand {
    /// Rows from `count` on become zeros.
    __device__ __forceinline__ static Operand load(const Bf16* first, std::int64_t stride, int count) {
        Operand loaded;
        unrolled<2, columns / 8>([&](int r, int pair) {
            const Bf16* from = first + row_of(r) * stride + column_of(2 * pair);
            loaded.at[pair][r] = row_of(r) < count ? *reinterpret_cast<const std::uint32_t*>(from) : 0;
        });
        return loaded;
    }

    /// Only the first `count` rows.
    __device__ __forceinline__ void store(Bf16* first, std::int64_t stride, int count) const {
        unrolled<2, columns / 8>([&](int r, int pair) {
            if (row_of(r) < count) {
                Bf16* to = first + row_of(r) * stride + column_of(2 * pair);
                *reinterpret_cast<std::uint32_t*>(to) = at[pair][r];
            }
        });
    }

    __device__ __forceinline__ float operator()(int r, int c) const {
        return __uint_as_float(c % 2 == 0 ? at[c / 2][r] << 16 : at[c / 2][r] & 0xffff0000);
    }

    std::uint32_t at[columns / 8][2];
};

/// fp32.
template <int columns>
struct Sums {
    __device__ __forceinline__ float& operator()(int r, int c) { return at[c / 2 * 4 + r * 2 + c % 2]; }

    /// Calls visit(value, r, c) for each of the lane's values.
    template <class Visit>
    __device__ __forceinline__ void each(const Visit& visit) {
        unrolled<columns / 4, 2>([&](int c, int r) { visit((*this)(r, c), r, c); });
    }

    __device__ __forceinline__ Operand<columns> rounded() const {
        Operand<columns> result;
        unrolled<columns / 4>([&](int i) { result.at[i / 2][i % 2] = round_pair(at[2 * i], at[2 * i + 1]); });
        return result;
    }

    float at[columns / 2];
};

/// Below any score, but finite, so that a row which has seen no key yet gives no NaN.
constexpr float lowest_exponent = -1e30F;

/// softmax(scores) values, over keys that come a tile at a time: the result is `sums` over the total.
template <int size>
struct RunningSoftmax {
    /// Returns the weights by which the caller is to add this tile's values to `sums`. A hidden key's score
    /// is minus infinity.
    template <int count>
    __device__ __forceinline__ Operand<count> weigh(Sums<count>& scores) {
        unrolled<2>([&](int r) {
            float top = scores(r, 0);
            unrolled<count / 4>([&](int c) { top = fmaxf(top, scores(r, c)); });
            top = fmaxf(largest[r], quad_max(top) * exponent_scale<size>);
            const float shrink = power_of_two(largest[r] - top);
            largest[r] = top;
            totals[r] *= shrink;
            unrolled<size / 4>([&](int c) { sums(r, c) *= shrink; });
        });
        scores.each([&](float& score, int r, int /*c*/) {
            score = power_of_two(score * exponent_scale<size> - largest[r]);
            totals[r] += score;
        });
        return scores.rounded();
    }

    Sums<size> sums{};
    float largest[2] = {lowest_exponent, lowest_exponent};  // Each weight so far is 2^(its exponent - this).
    float totals[2] = {};                                   // Of the weights in this lane's columns.
};

}  // namespace llama

// Flash attention: the scores exist only in registers, a tile at a time. Backward computes them again, once
// for the queries' gradient and once for the keys' and values'. So one warp does each sum, and needs no
// atomics.

#include <algorithm>

#include "tiles.cuh"

namespace llama {
namespace {

using std::int64_t;
using weft::Stream;
using weft::TensorView;
using Rows = HeadRows<Bf16>;
using Products = WarpgroupProducts;

constexpr int block_rows = 128;  // Queries, or keys, in a block's registers.
constexpr int team_rows = 64;    // Of those, the four warps' that multiply together.
constexpr int tile_rows = 64;    // Those of the other kind in one stage of the block's shared memory.
constexpr int block_threads = block_rows / warp_rows * 32;

/// While one block computes its weights, another on its SM can use the tensor cores. Only narrow heads leave
/// the registers for two.
template <int size>
constexpr int query_blocks_per_sm = size == 64 ? 2 : 1;

/// What backward needs of each query. Forward writes the first, and the queries' kernel the second.
struct Statistics {
    float log_total;  // A key's weight is 2^(its exponent - this).
    float mean;       // Of the weights' gradient, under the weights.
};

template <int size>
struct Stage {
    Tile<tile_rows, size> first;   // Keys, or queries.
    Tile<tile_rows, size> second;  // Values, or the context's gradient.
    Statistics statistics[tile_rows];
};

struct Problem {
    Problem(const Qkv& qkv, const TensorView& context, const TensorView& saved,
            const AttentionOptions& options)
        : queries(qkv.queries),
          keys(qkv.keys),
          values(qkv.values),
          context(context),
          statistics(data_of<Statistics>(saved)),
          rotations(data_of<Rotation>(options.rotary_table)),
          length(static_cast<int>(context.size(1))),
          padded_length(static_cast<int>(saved.size(2))),
          heads(static_cast<int>(context.size(2))),
          key_heads(static_cast<int>(qkv.keys.size(2))),
          window(static_cast<int>(std::min<int64_t>(options.window, length))) {}

    __device__ Statistics* statistics_of(int sequence, int head) const {
        return statistics + (int64_t{sequence} * heads + head) * padded_length;
    }

    Rows queries;
    Rows keys;
    Rows values;
    Rows context;
    Statistics* statistics;  // [sequences, heads, padded_length]
    const Rotation* rotations;
    int length;
    int padded_length;  // Whole blocks.
    int heads;
    int key_heads;
    int window;
};

template <int size>
__device__ __forceinline__ Stage<size>* shared_stages() {
    extern __shared__ __align__(512) uint4 shared_memory[];
    return reinterpret_cast<Stage<size>*>(shared_memory);
}

/// The first of the block's rows that this warp holds. The shuffle tells the compiler that its lanes agree.
__device__ __forceinline__ int warp_offset() {
    return __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / 32), 0) * warp_rows;
}

/// A warp's rows, from position `own` on, against `count` rows of a tile, from `other` on.
template <int count, bool owns_queries>
struct Pairs {
    /// The least and the most that a query is ahead of a key, if the own rows were `rows` from `first` on.
    __device__ __forceinline__ int2 distances(int first, int rows) const {
        const int least = owns_queries ? first - (other + count - 1) : other - (first + rows - 1);
        return {least, least + rows + count - 2};
    }

    /// The warps of a team agree on this.
    __device__ __forceinline__ bool are_all_hidden() const {
        const int2 apart = distances(own & -team_rows, team_rows);
        return apart.y < 0 || apart.x >= window;
    }

    /// Sets the scores of hidden pairs to minus infinity.
    __device__ __forceinline__ void hide(Sums<count>& scores) const {
        if (const int2 range = distances(own, warp_rows); range.x < 0 || range.y >= window) {
            scores.each([&](float& score, int r, int c) {
                const int apart = (own + row_of(r) - other - column_of(c)) * (owns_queries ? 1 : -1);
                score = static_cast<unsigned>(apart) < static_cast<unsigned>(window) ? score : -INFINITY;
            });
        }
    }

    int own;
    int other;
    int window;
};

/// Finishes the gradient of queries or keys from position `first` on: it scales the sums as the scores were,
/// and takes them back through the rotary embedding. A lane holds both features of each pair.
template <int size>
__device__ __forceinline__ Operand<size> unrotated(Sums<size>& sums, const Problem& problem, int first) {
    unrolled<2, size / 8>([&](int r, int c) {
        const int position = min(first + row_of(r), problem.length - 1);
        const Rotation by = problem.rotations[int64_t{position} * (size / 2) + column_of(c)];
        const float x = score_scale<size> * sums(r, c);
        const float y = score_scale<size> * sums(r, c + size / 8);
        sums(r, c) = x * by.cosine + y * by.sine;
        sums(r, c + size / 8) = y * by.cosine - x * by.sine;
    });
    return sums.rounded();
}

/// A block that holds queries of one head, and streams the keys and values that they see.
template <int size>
struct QueryBlock {
    /// The last queries have the most to do, so their blocks start first.
    __device__ __forceinline__ explicit QueryBlock(const Problem& problem)
        : problem(problem),
          sequence(static_cast<int>(blockIdx.x) / problem.heads),
          head(static_cast<int>(blockIdx.x) % problem.heads),
          key_head(head / (problem.heads / problem.key_heads)) {
        const int begin = static_cast<int>(gridDim.y - 1 - blockIdx.y) * block_rows;
        first = begin + warp_offset();
        first_key = max(0, begin - problem.window + 1) / tile_rows * tile_rows;
        tiles = (min(begin + block_rows, problem.length) - first_key + tile_rows - 1) / tile_rows;
        fetch(0, shared_stages<size>()[0]);
    }

    __device__ __forceinline__ void fetch(int tile, Stage<size>& stage) const {
        const int key = first_key + tile * tile_rows;
        stage.first.template fetch<block_threads>(problem.keys(sequence, key, key_head), problem.keys.stride,
                                                  problem.length - key);
        stage.second.template fetch<block_threads>(problem.values(sequence, key, key_head),
                                                   problem.values.stride, problem.length - key);
    }

    /// Calls use(stage, first row, pairs) for each `count` rows of each tile, unless they are all hidden.
    template <int count, class Use>
    __device__ __forceinline__ void for_each_step(const Use& use) const {
        const auto start = [&](int tile, Stage<size>& stage) { fetch(tile, stage); };
        stream_tiles(shared_stages<size>(), tiles, start, [&](int tile, Stage<size>& stage) {
            unrolled<tile_rows / count>([&](int step) {
                const Pairs<count, true> pairs{first, first_key + tile * tile_rows + step * count,
                                               problem.window};
                if (!pairs.are_all_hidden()) {
                    use(stage, step * count, pairs);
                }
            });
        });
    }

    __device__ __forceinline__ Operand<size> load(const Rows& from) const {
        return Operand<size>::load(from(sequence, first, head), from.stride, problem.length - first);
    }
    __device__ __forceinline__ void store(const Operand<size>& result, const Rows& to) const {
        result.store(to(sequence, first, head), to.stride, problem.length - first);
    }
    __device__ __forceinline__ Statistics& statistics(int r) const {
        return problem.statistics_of(sequence, head)[first + row_of(r)];
    }

    const Problem& problem;
    int sequence;
    int head;
    int key_head;
    int first = 0;  // This warp's first query.
    int first_key = 0;
    int tiles = 0;
};

template <int size>
__global__ void __launch_bounds__(block_threads, query_blocks_per_sm<size>) forward_kernel(Problem problem) {
    await_previous_kernel();
    const QueryBlock<size> block(problem);
    Operand<size> queries = block.load(problem.queries);
    RunningSoftmax<size> softmax;
    constexpr int count = tile_rows;
    block.template for_each_step<count>([&](Stage<size>& stage, int row, Pairs<count, true> pairs) {
        Sums<count> scores;
        Products::dot(scores, queries, stage.first, row);
        Products::await(scores);
        pairs.hide(scores);
        Operand<count> weights = softmax.weigh(scores);
        Products::mix(softmax.sums, weights, stage.second, row);
        Products::await(softmax.sums);
    });
    unrolled<2>([&](int r) {
        const float total = quad_sum(softmax.totals[r]);
        const float share = 1 / total;
        unrolled<size / 4>([&](int c) { softmax.sums(r, c) *= share; });
        // Rows past the end get weights of 0 in backward.
        const bool is_real = block.first + row_of(r) < problem.length;
        if (lane() % 4 == 0) {
            block.statistics(r).log_total = is_real ? softmax.largest[r] + log2f(total) : INFINITY;
        }
    });
    block.store(softmax.sums.rounded(), problem.context);
}

template <int size>
__global__ void __launch_bounds__(block_threads, query_blocks_per_sm<size>)
    query_gradient_kernel(Problem problem, Rows d_context, Rows d_queries) {
    await_previous_kernel();
    const QueryBlock<size> block(problem);
    Operand<size> queries = block.load(problem.queries);
    const Operand<size> context = block.load(problem.context);
    Operand<size> d_mixed = block.load(d_context);
    Statistics own[2];
    unrolled<2>([&](int r) {
        float sum = 0;
        unrolled<size / 4>([&](int c) { sum += context(r, c) * d_mixed(r, c); });
        own[r] = {block.statistics(r).log_total, quad_sum(sum)};
        if (lane() % 4 == 0) {
            block.statistics(r).mean = own[r].mean;
        }
    });

    Sums<size> sums{};
    constexpr int count = 32;  // What the registers have room for.
    block.template for_each_step<count>([&](Stage<size>& stage, int row, Pairs<count, true> pairs) {
        Sums<count> weights;
        Sums<count> gradients;
        Products::dot(weights, queries, stage.first, row);
        Products::dot(gradients, d_mixed, stage.second, row);
        Products::await<1>(weights);
        pairs.hide(weights);
        weights.each([&](float& weight, int r, int /*c*/) {
            weight = power_of_two(weight * exponent_scale<size> - own[r].log_total);
        });
        Products::await(gradients);
        gradients.each(
            [&](float& gradient, int r, int c) { gradient = weights(r, c) * (gradient - own[r].mean); });
        Operand<count> d_scores = gradients.rounded();
        Products::mix(sums, d_scores, stage.first, row);
        Products::await(sums);
    });
    block.store(unrotated(sums, problem, block.first), d_queries);
}

constexpr int key_stages = 3;

/// A block holds keys and values of one head, and streams the queries that see them, from all of the group's
/// heads. So its scores are transposed. The first keys have the most to do.
///
/// It has its SM to itself, so it keeps the tensor cores busy alone: it fetches while a tile's first products
/// run, and leaves the last running into the next tile. That one still reads its stage, which makes three.
template <int size>
__global__ void __launch_bounds__(block_threads)
    key_gradient_kernel(Problem problem, Rows d_context, Rows d_keys, Rows d_values) {
    await_previous_kernel();
    const int sequence = static_cast<int>(blockIdx.x) / problem.key_heads;
    const int key_head = static_cast<int>(blockIdx.x) % problem.key_heads;
    const int group = problem.heads / problem.key_heads;
    const int begin = static_cast<int>(blockIdx.y) * block_rows;
    const int end = group == 0 ? begin : begin + min(problem.length - begin, block_rows + problem.window - 1);
    const int first = begin + warp_offset();

    int query = begin;  // The tile that is being fetched, and its stage.
    int member = 0;
    int slot = 0;
    const auto fetch = [&] {
        if (query >= end) {
            return;
        }
        Stage<size>& stage = shared_stages<size>()[slot];
        const int head = key_head * group + member;
        stage.first.template fetch<block_threads>(problem.queries(sequence, query, head),
                                                  problem.queries.stride, problem.length - query);
        stage.second.template fetch<block_threads>(d_context(sequence, query, head), d_context.stride,
                                                   problem.length - query);
        if (const int row = 2 * static_cast<int>(threadIdx.x); row < tile_rows) {
            copy_16_bytes(&stage.statistics[row], problem.statistics_of(sequence, head) + query + row, true);
        }
    };
    fetch();
    const int rows = problem.length - first;
    auto keys = Operand<size>::load(problem.keys(sequence, first, key_head), problem.keys.stride, rows);
    auto values = Operand<size>::load(problem.values(sequence, first, key_head), problem.values.stride, rows);

    Sums<size> key_sums{};
    Sums<size> value_sums{};
    constexpr bool overlaps = size == 64;  // Wider heads leave no registers for that, nor for whole tiles.
    constexpr int count = overlaps ? tile_rows : tile_rows / 2;
    while (query < end) {
        await_copies();
        __syncthreads();
        Stage<size>& stage = shared_stages<size>()[slot];
        const int first_query = query;
        slot = slot + 1 < key_stages ? slot + 1 : 0;
        member = member + 1 < group ? member + 1 : 0;
        query += member == 0 ? tile_rows : 0;
        if constexpr (!overlaps) {
            fetch();
        }
#pragma unroll 1  // Unrolled, the widest heads run out of registers.
        for (int row = 0; row < tile_rows; row += count) {
            Sums<count> weights;
            Sums<count> gradients;
            Products::dot(weights, keys, stage.first, row);
            Products::dot(gradients, values, stage.second, row);
            if constexpr (overlaps) {
                fetch();
            }
            Products::await<1>(weights);
            Pairs<count, false>{first, first_query + row, problem.window}.hide(weights);
            const Statistics* statistics = stage.statistics + row;
            weights.each([&](float& weight, int /*r*/, int c) {
                weight = power_of_two(weight * exponent_scale<size> - statistics[column_of(c)].log_total);
            });
            Operand<count> rounded_weights = weights.rounded();
            Products::mix(value_sums, rounded_weights, stage.second, row);
            Products::await<1>(gradients);
            gradients.each([&](float& gradient, int r, int c) {
                const float weight = overlaps ? weights(r, c) : rounded_weights(r, c);
                gradient = weight * (gradient - statistics[column_of(c)].mean);
            });
            Operand<count> d_scores = gradients.rounded();
            Products::mix(key_sums, d_scores, stage.first, row);
            if constexpr (!overlaps) {
                Products::await(key_sums);
            }
        }
    }
    Products::await(key_sums);
    Products::await(value_sums);
    unrotated(key_sums, problem, first).store(d_keys(sequence, first, key_head), d_keys.stride, rows);
    value_sums.rounded().store(d_values(sequence, first, key_head), d_values.stride, rows);
}

/// A block for each `block_rows` positions of each head.
template <int size>
Launch blocks_over(const TensorView& heads, int stages = 2) {
    return {dim3(heads.size(0) * heads.size(2), divide_up(heads.size(1), block_rows)), block_threads,
            stages * static_cast<int>(sizeof(Stage<size>))};
}

}  // namespace

weft::Tensor flash_forward(const Qkv& qkv, const TensorView& context, Stream& stream,
                           const AttentionOptions& options) {
    const int64_t padded_length = divide_up(context.size(1), block_rows) * block_rows;
    weft::Tensor saved({context.size(0), context.size(2), padded_length, 2}, weft::DType::f32, stream);
    with_head_size(qkv, [&](auto size) {
        launch(forward_kernel<size>, blocks_over<size>(qkv.queries), stream,
               Problem(qkv, context, saved, options));
    });
    return saved;
}

void flash_backward(const Qkv& qkv, const TensorView& context, const TensorView& saved,
                    const TensorView& d_context, const Qkv& d_qkv, Stream& stream,
                    const AttentionOptions& options) {
    const Problem problem(qkv, context, saved, options);
    with_head_size(qkv, [&](auto size) {
        launch(query_gradient_kernel<size>, blocks_over<size>(qkv.queries), stream, problem, Rows(d_context),
               Rows(d_qkv.queries));
        launch(key_gradient_kernel<size>, blocks_over<size>(qkv.keys, key_stages), stream, problem,
               Rows(d_context), Rows(d_qkv.keys), Rows(d_qkv.values));
    });
}

}  // namespace llama

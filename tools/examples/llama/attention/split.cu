// Attention for one new token of each sequence. So few queries would leave a GPU idle, so the context is
// split: a block of one warp takes some tiles of one KV head, for all the query heads of its group at once.
// It also rotates the new token, and adds it to the cache. A second kernel joins the blocks' results.

#include <algorithm>

#include "tiles.cuh"

namespace llama {
namespace {

using std::int64_t;
using weft::TensorView;
using Rows = HeadRows<Bf16>;

constexpr int block_heads = warp_rows;  // The rows of one product. A larger group takes several blocks.
constexpr int tile_keys = 32;
constexpr int most_splits = 96;

/// One split's weights for one query: each is 2^(its exponent - largest).
struct alignas(8) Weights {
    float largest;
    float total;
};

struct Step {
    Rows queries;
    Rows keys;
    Rows values;
    Rows cached_keys;
    Rows cached_values;
    const int64_t* positions;
    Rotation* rotations;
    float* sums;       // [sequences, heads, splits, size]
    Weights* weights;  // [sequences, heads, splits]
    int heads;
    int key_heads;
    int splits;
    int window;
};

template <int size>
struct CacheTile {
    Tile<tile_keys, size> keys;
    Tile<tile_keys, size> values;
};

/// The grid is (sequences * KV heads, splits, parts of a group). The splits take the tiles in turn.
template <int size>
__global__ void __launch_bounds__(32) split_kernel(Step step) {
    __shared__ CacheTile<size> stages[2];
    __shared__ Packet<Bf16, size> fresh[1 + block_heads];  // The new key, and then the queries.
    const int sequence = static_cast<int>(blockIdx.x) / step.key_heads;
    const int key_head = static_cast<int>(blockIdx.x) % step.key_heads;
    const int split = static_cast<int>(blockIdx.y);
    const int group = step.heads / step.key_heads;
    const int first_head = key_head * group + static_cast<int>(blockIdx.z) * block_heads;
    const int heads = min(block_heads, (key_head + 1) * group - first_head);

    await_previous_kernel();
    const int position = static_cast<int>(step.positions[sequence]);
    const int first_key = max(0, position - step.window + 1) + split * tile_keys;
    const int tiles = first_key > position ? 0 : (position - first_key) / (step.splits * tile_keys) + 1;
    const auto key_of = [&](int tile) { return first_key + tile * step.splits * tile_keys; };
    const auto fetch = [&](int tile, CacheTile<size>& stage) {
        const int key = key_of(tile);
        stage.keys.template fetch<32>(step.cached_keys(sequence, key, key_head), step.cached_keys.stride,
                                      position - key);
        stage.values.template fetch<32>(step.cached_values(sequence, key, key_head),
                                        step.cached_values.stride, position - key);
    };
    if (tiles > 0) {
        fetch(0, stages[0]);
    }

    const int own = 8 * lane();  // The features of the new key and value that this lane moves.
    Packet<Bf16, 8> value{};
    if (own < size) {
        value = packet_at<8>(step.values(sequence, 0, key_head) + own);
    }
    constexpr int half = size / 2;
    for (int item = own; item < (1 + heads) * half; item += 8 * 32) {
        const int row = item / half;
        const int feature = item % half;
        Bf16* from =
            row == 0 ? step.keys(sequence, 0, key_head) : step.queries(sequence, 0, first_head + row - 1);
        rotate_pairs<8>(from + feature, fresh[row].at + feature, half,
                        step.rotations + int64_t{position} * half + feature, 1);
    }
    __syncwarp();
    auto queries = Operand<size>::load(fresh[1].at, size, heads);

    RunningSoftmax<size> softmax;
    stream_tiles(stages, tiles, fetch, [&](int tile, CacheTile<size>& stage) {
        const int newest = position - key_of(tile);
        // No block reads the new token's place in the cache, so none has to wait for this.
        if (newest < tile_keys && own < size) {
            const Packet<Bf16, 8> key = packet_at<8>(fresh[0].at + own);
            stage.keys.at(newest, own) = key;
            stage.values.at(newest, own) = value;
            if (blockIdx.z == 0) {
                packet_at<8>(step.cached_keys(sequence, position, key_head) + own) = key;
                packet_at<8>(step.cached_values(sequence, position, key_head) + own) = value;
            }
        }
        __syncwarp();
        Sums<tile_keys> scores;
        WarpProducts::dot(scores, queries, stage.keys);
        scores.each(
            [&](float& score, int /*r*/, int c) { score = column_of(c) <= newest ? score : -INFINITY; });
        Operand<tile_keys> weights = softmax.weigh(scores);
        WarpProducts::mix(softmax.sums, weights, stage.values);
    });

    unrolled<2>([&](int r) {
        const float total = quad_sum(softmax.totals[r]);
        const int64_t slot = (int64_t{sequence} * step.heads + first_head + row_of(r)) * step.splits + split;
        if (row_of(r) < heads) {
            unrolled<size / 8>([&](int pair) {
                const float* sums = &softmax.sums(r, 2 * pair);
                packet_at<2>(step.sums + slot * size + column_of(2 * pair)) = {sums[0], sums[1]};
            });
            if (lane() % 4 == 0) {
                step.weights[slot] = {softmax.largest[r], total};
            }
        }
    });
}

template <class Join>
__device__ __forceinline__ float over_warp(float value, const Join& join) {
    unrolled<5>([&](int bit) { value = join(value, __shfl_xor_sync(all_lanes, value, 1 << bit)); });
    return value;
}

/// A block for each query, with a warp for each 8 of its features. The lanes share out the splits.
__global__ void join_kernel(Step step, Rows context) {
    constexpr int count = most_splits / 32;
    const int feature = static_cast<int>(threadIdx.x / 32) * 8;
    await_previous_kernel();
    Weights weights[count];
    Packet<float, 8> parts[count] = {};
    float largest = lowest_exponent;
    unrolled<count>([&](int i) {
        const int split = 32 * i + lane();
        const int64_t slot = int64_t{blockIdx.x} * step.splits + split;
        weights[i] = {lowest_exponent, 0};
        if (split < step.splits) {
            weights[i] = step.weights[slot];
            parts[i] = packet_at<8>(step.sums + slot * context.size + feature);
        }
    });
    unrolled<count>([&](int i) { largest = fmaxf(largest, weights[i].largest); });
    largest = over_warp(largest, [](float a, float b) { return fmaxf(a, b); });

    const auto joined = [&](const auto& part_of) {
        float sum = 0;
        unrolled<count>([&](int i) { sum += power_of_two(weights[i].largest - largest) * part_of(i); });
        return over_warp(sum, [](float a, float b) { return a + b; });
    };
    const float share = 1 / joined([&](int i) { return weights[i].total; });
    Packet<Bf16, 8> result;
    unrolled<8>([&](int j) { result.at[j] = Bf16(share * joined([&](int i) { return parts[i].at[j]; })); });
    if (lane() == 0) {
        packet_at<8>(context(blockIdx.x / step.heads, 0, blockIdx.x % step.heads) + feature) = result;
    }
}

}  // namespace

void split_attend_next(const Qkv& qkv, const TensorView& positions, const KvCache& cache,
                       const TensorView& context, weft::Stream& stream, const AttentionOptions& options) {
    if (context.element_count() == 0) {
        return;  // Without queries, nothing will read the cache either.
    }
    constexpr int64_t enough_blocks = 1024;
    const int64_t sequences = context.size(0);
    const int64_t heads = context.size(2);
    const int64_t key_heads = qkv.keys.size(2);
    const int64_t tiles = divide_up(std::min(cache.keys.size(1), options.window), tile_keys);
    const int64_t splits =
        std::min({tiles, divide_up(enough_blocks, sequences * key_heads), int64_t{most_splits}});
    const weft::Tensor sums({sequences, heads, splits, context.size(3)}, weft::DType::f32, stream);
    const weft::Tensor weights({sequences, heads, splits, 2}, weft::DType::f32, stream);
    const Step step{.queries = Rows(qkv.queries),
                    .keys = Rows(qkv.keys),
                    .values = Rows(qkv.values),
                    .cached_keys = Rows(cache.keys),
                    .cached_values = Rows(cache.values),
                    .positions = data_of<int64_t>(positions),
                    .rotations = data_of<Rotation>(options.rotary_table),
                    .sums = data_of<float>(sums),
                    .weights = data_of<Weights>(weights),
                    .heads = static_cast<int>(heads),
                    .key_heads = static_cast<int>(key_heads),
                    .splits = static_cast<int>(splits),
                    .window = static_cast<int>(options.window)};
    with_head_size(qkv, [&](auto size) {
        const dim3 blocks(sequences * key_heads, splits, divide_up(heads / key_heads, block_heads));
        launch(split_kernel<size>, {blocks, 32}, stream, step);
        launch(join_kernel, {dim3(sequences * heads), size / 8 * 32}, stream, step, Rows(context));
    });
}

}  // namespace llama

// Attention as it is defined, in fp32, for any head size and device. It stores the weights of only a chunk of
// positions at a time, so its memory is linear in the sequence.

#include <algorithm>
#include <cmath>

#include <weft/copy.hpp>
#include <weft/fill.hpp>

#include "kernels.cuh"

namespace llama {
namespace {

using std::int64_t;
using weft::DType;
using weft::Stream;
using weft::Tensor;
using weft::TensorView;
using Rows = HeadRows<float>;

constexpr int64_t chunk_length = 128;

/// One head of one token.
struct Query {
    int64_t sequence;
    int64_t row;
    int64_t head;
    int64_t first_key;  // It sees these two, and those between.
    int64_t last_key;
};

/// The queries of some rows of every sequence. Each has a row of `reach` weights.
struct Chunk {
    Chunk(const Qkv& qkv, const TensorView& cached, int64_t most_seen, int64_t begin)
        : sequences(qkv.queries.size(0)),
          first_row(begin),
          rows(std::min(chunk_length, qkv.queries.size(1) - begin)),
          reach(cached ? qkv.keys.size(1) : begin + rows),
          heads(qkv.queries.size(2)),
          key_heads(qkv.keys.size(2)),
          window(most_seen),
          positions(data_of<int64_t>(cached)),
          scale(1 / std::sqrt(static_cast<float>(qkv.keys.size(3)))) {}

    ON_ANY_DEVICE int64_t queries() const { return sequences * rows * heads; }
    ON_ANY_DEVICE int64_t group_size() const { return heads / key_heads; }
    ON_ANY_DEVICE Query query(int64_t index) const {
        const int64_t sequence = index / heads / rows;
        const int64_t row = first_row + index / heads % rows;
        const int64_t position = positions != nullptr ? positions[sequence] : row;
        return {sequence, row, index % heads, position < window ? 0 : position - window + 1, position};
    }

    int64_t sequences;
    int64_t first_row;
    int64_t rows;
    int64_t reach;
    int64_t heads;
    int64_t key_heads;
    int64_t window;
    const int64_t* positions;
    float scale;
};

/// A tensor in f32: itself, or else a copy.
class Wide {
public:
    Wide(const TensorView& view, Stream& stream)
        : copy_(view.dtype() == DType::f32 ? Tensor() : Tensor(view.shape(), DType::f32, stream)),
          rows_(copy_ ? copy_ : view) {
        if (copy_) {
            weft::copy(view, copy_, stream);
        }
    }
    Rows rows() const { return rows_; }

private:
    Tensor copy_;
    Rows rows_;
};

/// products[query, j] = per_query[query] . per_key[j], for the keys that the query sees.
Tensor multiply(Chunk chunk, Rows per_query, Rows per_key, Stream& stream) {
    Tensor result({chunk.queries(), chunk.reach}, DType::f32, stream);
    float* products = data_of<float>(result);
    for_each(result.element_count(), stream, [=] ON_ANY_DEVICE(int64_t item) {
        const Query query = chunk.query(item / chunk.reach);
        if (const int64_t j = item % chunk.reach; j >= query.first_key && j <= query.last_key) {
            const float* left = per_query(query.sequence, query.row, query.head);
            const float* right = per_key(query.sequence, j, query.head / chunk.group_size());
            float sum = 0;
            for (int64_t feature = 0; feature < per_key.size; ++feature) {
                sum += left[feature] * right[feature];
            }
            products[item] = sum;
        }
    });
    return result;
}

/// per_query[query] = the sum of weights[query, j] per_key[j].
void mix_keys(Chunk chunk, const float* weights, Rows per_key, Rows per_query, Stream& stream) {
    for_each(chunk.queries() * per_key.size, stream, [=] ON_ANY_DEVICE(int64_t item) {
        const Query query = chunk.query(item / per_key.size);
        const int64_t feature = item % per_key.size;
        const float* row = weights + item / per_key.size * chunk.reach;
        const float* column = per_key(query.sequence, 0, query.head / chunk.group_size()) + feature;
        float sum = 0;
        for (int64_t j = query.first_key; j <= query.last_key; ++j) {
            sum += row[j] * column[j * per_key.stride];
        }
        per_query(query.sequence, query.row, query.head)[feature] = sum;
    });
}

/// Its transpose: per_key[j] += the sum of weights[query, j] per_query[query], over the queries that see j.
void mix_queries(Chunk chunk, const float* weights, Rows per_query, Rows per_key, Stream& stream) {
    const int64_t width = chunk.key_heads * per_key.size;
    for_each(chunk.sequences * chunk.reach * width, stream, [=] ON_ANY_DEVICE(int64_t item) {
        const int64_t sequence = item / width / chunk.reach;
        const int64_t j = item / width % chunk.reach;
        const int64_t feature = item % per_key.size;
        const int64_t first_head = item % width / per_key.size * chunk.group_size();
        float sum = 0;
        for (int64_t row = j > chunk.first_row ? j : chunk.first_row;
             row < chunk.reach && row - j < chunk.window; ++row) {
            const int64_t token = sequence * chunk.rows + row - chunk.first_row;
            for (int64_t head = first_head, end = head + chunk.group_size(); head < end; ++head) {
                sum += weights[(token * chunk.heads + head) * chunk.reach + j] *
                       per_query(sequence, row, head)[feature];
            }
        }
        per_key(sequence, j, 0)[item % width] += sum;
    });
}

Tensor softmax_weights(Chunk chunk, Rows queries, Rows keys, Stream& stream) {
    Tensor weights = multiply(chunk, queries, keys, stream);
    float* products = data_of<float>(weights);
    for_each(chunk.queries(), stream, [=] ON_ANY_DEVICE(int64_t index) {
        const Query query = chunk.query(index);
        float* row = products + index * chunk.reach;
        float largest = row[query.last_key];
        for (int64_t j = query.first_key; j < query.last_key; ++j) {
            largest = std::fmax(largest, row[j]);
        }
        float sum = 0;
        for (int64_t j = query.first_key; j <= query.last_key; ++j) {
            row[j] = std::exp((row[j] - largest) * chunk.scale);
            sum += row[j];
        }
        for (int64_t j = query.first_key; j <= query.last_key; ++j) {
            row[j] /= sum;
        }
    });
    return weights;
}

/// Turns the weights' gradient into the products'.
void softmax_backward(Chunk chunk, const float* weights, float* gradients, Stream& stream) {
    for_each(chunk.queries(), stream, [=] ON_ANY_DEVICE(int64_t index) {
        const Query query = chunk.query(index);
        const int64_t first = index * chunk.reach + query.first_key;
        const int64_t last = index * chunk.reach + query.last_key;
        float mean = 0;
        for (int64_t j = first; j <= last; ++j) {
            mean += weights[j] * gradients[j];
        }
        for (int64_t j = first; j <= last; ++j) {
            gradients[j] = chunk.scale * weights[j] * (gradients[j] - mean);
        }
    });
}

}  // namespace

void plain_forward(const Qkv& qkv, const TensorView& positions, int64_t window, const TensorView& context,
                   Stream& stream) {
    const Wide queries(qkv.queries, stream);
    const Wide keys(qkv.keys, stream);
    const Wide values(qkv.values, stream);
    const Tensor mixed(context.shape(), DType::f32, stream);
    for (int64_t row = 0; row < context.size(1); row += chunk_length) {
        const Chunk chunk(qkv, positions, window, row);
        const Tensor weights = softmax_weights(chunk, queries.rows(), keys.rows(), stream);
        mix_keys(chunk, data_of<float>(weights), values.rows(), Rows(mixed), stream);
    }
    weft::copy(mixed, context, stream);
}

void plain_backward(const Qkv& qkv, int64_t window, const TensorView& d_context, const Qkv& d_qkv,
                    Stream& stream) {
    const Wide queries(qkv.queries, stream);
    const Wide keys(qkv.keys, stream);
    const Wide values(qkv.values, stream);
    const Wide d_mixed(d_context, stream);
    const Tensor d_queries(qkv.queries.shape(), DType::f32, stream);
    const Tensor d_keys(qkv.keys.shape(), DType::f32, stream);
    const Tensor d_values(qkv.values.shape(), DType::f32, stream);
    weft::fill(d_keys, 0, stream);
    weft::fill(d_values, 0, stream);
    for (int64_t row = 0; row < d_context.size(1); row += chunk_length) {
        const Chunk chunk(qkv, {}, window, row);
        const Tensor weights = softmax_weights(chunk, queries.rows(), keys.rows(), stream);
        const Tensor gradients = multiply(chunk, d_mixed.rows(), values.rows(), stream);
        softmax_backward(chunk, data_of<float>(weights), data_of<float>(gradients), stream);
        mix_keys(chunk, data_of<float>(gradients), keys.rows(), Rows(d_queries), stream);
        mix_queries(chunk, data_of<float>(gradients), queries.rows(), Rows(d_keys), stream);
        mix_queries(chunk, data_of<float>(weights), d_mixed.rows(), Rows(d_values), stream);
    }
    weft::copy(d_queries, d_qkv.queries, stream);
    weft::copy(d_keys, d_qkv.keys, stream);
    weft::copy(d_values, d_qkv.values, stream);
}

}  // namespace llama

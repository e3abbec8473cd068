#include <cmath>

#include <weft/copy.hpp>

#include "attention.hpp"
#include "device.cuh"

namespace llama {
namespace {

using std::int64_t;
using weft::DType;
using weft::Stream;
using weft::Tensor;
using weft::TensorView;

/// An f32 matrix whose rows are made of heads.
struct HeadRows {
    ON_ANY_DEVICE float* operator()(int64_t row, int64_t head) const {
        return data + row * stride + head * size;
    }

    float* data;
    int64_t stride;
    int64_t size;
};

/// Which keys each query sees. A query is one head of one token, and has a row of `reach` weights.
struct Causality {
    ON_ANY_DEVICE int64_t position(int64_t token) const {
        return (filled != nullptr ? *filled : 0) + token % length;
    }
    ON_ANY_DEVICE int64_t first_key(int64_t token) const { return token - token % length; }
    ON_ANY_DEVICE int64_t group_size() const { return query_heads / key_heads; }

    int64_t tokens;
    int64_t length;
    int64_t reach;
    int64_t query_heads;
    int64_t key_heads;
    const int64_t* filled;
};

/// The heads of a matrix, from the column `first` on.
HeadRows head_rows(const Heads& heads, const TensorView& matrix, int64_t first = 0) {
    return {data_of<float>(matrix) + first, matrix.stride(0), heads.size};
}

Tensor in_f32(const TensorView& view, Stream& stream) {
    Tensor wide(view.shape(), DType::f32, stream);
    weft::copy(view, wide, stream);
    return wide;
}

/// Turns each feature of a query or key together with the one half a head on. A `sign` of -1 turns them back.
void rotate(Causality at, HeadRows qkv, const float* frequencies, float sign, Stream& stream) {
    const int64_t half = qkv.size / 2;
    const int64_t heads = at.query_heads + at.key_heads;
    for_each(at.tokens * heads * half, stream, [=] ON_ANY_DEVICE(int64_t item) {
        const int64_t token = item / half / heads;
        const float angle = sign * static_cast<float>(at.position(token)) * frequencies[item % half];
        float* pair = qkv(token, item / half % heads) + item % half;
        const float first = pair[0];
        pair[0] = first * std::cos(angle) - pair[half] * std::sin(angle);
        pair[half] = pair[half] * std::cos(angle) + first * std::sin(angle);
    });
}

void append_to_cache(Causality at, HeadRows fresh, HeadRows cache, Stream& stream) {
    const int64_t width = 2 * at.key_heads * cache.size;
    for_each(at.tokens * width, stream, [=] ON_ANY_DEVICE(int64_t item) {
        cache(at.position(item / width), 0)[item % width] = fresh(item / width, 0)[item % width];
    });
}

/// products[query, j] = per_query[query] . per_key[j], for the keys that the query sees.
void multiply(Causality at, HeadRows per_query, HeadRows per_key, float* products, Stream& stream) {
    for_each(at.tokens * at.query_heads * at.reach, stream, [=] ON_ANY_DEVICE(int64_t item) {
        const int64_t token = item / at.reach / at.query_heads;
        const int64_t head = item / at.reach % at.query_heads;
        if (item % at.reach <= at.position(token)) {
            const float* left = per_query(token, head);
            const float* right = per_key(at.first_key(token) + item % at.reach, head / at.group_size());
            float sum = 0;
            for (int64_t feature = 0; feature < per_key.size; ++feature) {
                sum += left[feature] * right[feature];
            }
            products[item] = sum;
        }
    });
}

/// per_query[query] = the sum of weights[query, j] per_key[j].
void mix_keys(Causality at, const float* weights, HeadRows per_key, HeadRows per_query, Stream& stream) {
    for_each(at.tokens * at.query_heads * per_key.size, stream, [=] ON_ANY_DEVICE(int64_t item) {
        const int64_t query = item / per_key.size;
        const int64_t feature = item % per_key.size;
        const int64_t token = query / at.query_heads;
        const int64_t head = query % at.query_heads;
        const float* column = per_key(at.first_key(token), head / at.group_size()) + feature;
        float sum = 0;
        for (int64_t j = 0, last = at.position(token); j <= last; ++j) {
            sum += weights[query * at.reach + j] * column[j * per_key.stride];
        }
        per_query(token, head)[feature] = sum;
    });
}

/// Its transpose: per_key[j] = the sum of weights[query, j] per_query[query], over the queries that see j.
void mix_queries(Causality at, const float* weights, HeadRows per_query, HeadRows per_key, Stream& stream) {
    for_each(at.tokens * at.key_heads * per_key.size, stream, [=] ON_ANY_DEVICE(int64_t item) {
        const int64_t feature = item % per_key.size;
        const int64_t key = item / per_key.size / at.key_heads;
        const int64_t key_head = item / per_key.size % at.key_heads;
        const int64_t j = at.position(key);
        const weft::Range group{key_head * at.group_size(), (key_head + 1) * at.group_size()};
        float sum = 0;
        for (int64_t token = key, end = at.first_key(key) + at.length; token < end; ++token) {
            for (int64_t head = group.begin; head < group.end; ++head) {
                sum +=
                    weights[(token * at.query_heads + head) * at.reach + j] * per_query(token, head)[feature];
            }
        }
        per_key(key, key_head)[feature] = sum;
    });
}

void softmax(Causality at, float scale, float* products, Stream& stream) {
    for_each(at.tokens * at.query_heads, stream, [=] ON_ANY_DEVICE(int64_t query) {
        float* row = products + query * at.reach;
        const int64_t last = at.position(query / at.query_heads);
        float largest = row[0];
        for (int64_t j = 1; j <= last; ++j) {
            largest = std::fmax(largest, row[j]);
        }
        float sum = 0;
        for (int64_t j = 0; j <= last; ++j) {
            row[j] = std::exp((row[j] - largest) * scale);
            sum += row[j];
        }
        for (int64_t j = 0; j <= last; ++j) {
            row[j] /= sum;
        }
    });
}

/// Turns the weights' gradient into the products'.
void softmax_backward(Causality at, float scale, const float* weights, float* gradients, Stream& stream) {
    for_each(at.tokens * at.query_heads, stream, [=] ON_ANY_DEVICE(int64_t query) {
        const int64_t first = query * at.reach;
        const int64_t last = first + at.position(query / at.query_heads);
        float mean = 0;
        for (int64_t j = first; j <= last; ++j) {
            mean += weights[j] * gradients[j];
        }
        for (int64_t j = first; j <= last; ++j) {
            gradients[j] = scale * weights[j] * (gradients[j] - mean);
        }
    });
}

float scale_of(const Heads& heads) {
    return 1 / std::sqrt(static_cast<float>(heads.size));
}

}  // namespace

AttentionTrace attend(const Heads& heads, int64_t length, const TensorView& qkv, const KvCache& cache,
                      const TensorView& context, Stream& stream) {
    const int64_t reach = cache.rows ? cache.rows.size(0) : length;
    const Causality at{qkv.size(0), length, reach, heads.queries, heads.keys, data_of<int64_t>(cache.filled)};
    AttentionTrace trace{in_f32(qkv, stream), Tensor({at.tokens, heads.queries, reach}, DType::f32, stream)};
    const HeadRows queries = head_rows(heads, trace.qkv);
    rotate(at, queries, data_of<float>(heads.frequencies), 1, stream);

    TensorView keys_and_values = trace.qkv.columns({heads.query_features(), heads.qkv_features()});
    if (cache.rows) {
        append_to_cache(at, head_rows(heads, keys_and_values), head_rows(heads, cache.rows), stream);
        keys_and_values = cache.rows;
    }
    float* weights = data_of<float>(trace.weights);
    multiply(at, queries, head_rows(heads, keys_and_values), weights, stream);
    softmax(at, scale_of(heads), weights, stream);
    const Tensor mixed(context.shape(), DType::f32, stream);
    mix_keys(at, weights, head_rows(heads, keys_and_values, heads.key_features()), head_rows(heads, mixed),
             stream);
    weft::copy(mixed, context, stream);
    return trace;
}

void attend_backward(const Heads& heads, const AttentionTrace& trace, const TensorView& d_context,
                     const TensorView& d_qkv, Stream& stream) {
    const int64_t length = trace.weights.size(-1);
    const Causality at{d_qkv.size(0), length, length, heads.queries, heads.keys, nullptr};
    const int64_t keys = heads.query_features();
    const int64_t values = keys + heads.key_features();
    const Tensor d_mixed = in_f32(d_context, stream);
    const Tensor d_weights(trace.weights.shape(), DType::f32, stream);
    const Tensor d_wide(d_qkv.shape(), DType::f32, stream);
    const float* weights = data_of<float>(trace.weights);
    float* gradients = data_of<float>(d_weights);

    mix_queries(at, weights, head_rows(heads, d_mixed), head_rows(heads, d_wide, values), stream);
    multiply(at, head_rows(heads, d_mixed), head_rows(heads, trace.qkv, values), gradients, stream);
    softmax_backward(at, scale_of(heads), weights, gradients, stream);
    mix_keys(at, gradients, head_rows(heads, trace.qkv, keys), head_rows(heads, d_wide), stream);
    mix_queries(at, gradients, head_rows(heads, trace.qkv), head_rows(heads, d_wide, keys), stream);
    rotate(at, head_rows(heads, d_wide), data_of<float>(heads.frequencies), -1, stream);
    weft::copy(d_wide, d_qkv, stream);
}

}  // namespace llama

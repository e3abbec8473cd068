#pragma once

// What the calls of <weft/sampling.hpp> share.

#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/sampling/kernels.hpp"
#include "layers/vocabulary/operands.hpp"

namespace weft::detail {

/// This rank's logits, without the vocabulary's padding.
struct ShardedLogits {
    /// Validates its arguments. `tokens` is the shape that the call's other tensors give them.
    ShardedLogits(const Check& check, const Group& group, const Partition& vocabulary,
                  const TensorView& logits, const Shape& tokens, std::int64_t unpadded_size);

    std::int64_t tokens() const { return matrix.size(0); }
    KeySource keys() const { return {matrix, own.begin, widest}; }
    /// With no cuts.
    Distributions distributions(const PerToken<float>& temperature) const {
        return Distributions::over(vocabulary_size, temperature);
    }

    TensorView matrix;
    Range own;
    std::int64_t vocabulary_size;
    std::int64_t widest;  ///< No rank has more ids.
};

void describe_logits(Comparison& comparison, const Partition& vocabulary, const TensorView& logits,
                     std::int64_t unpadded_size);

/// Validates a temperature that the host can see.
void check_temperature(const Check& check, float temperature);

/// The temporary tensors of one call, and its kernels.
class SamplingWork {
public:
    /// Loads the kernels, so make it before the call communicates.
    SamplingWork(const Group& group, Stream& stream)
        : group_(group), stream_(stream), kernels_(SamplingKernels::of(stream.device())) {}

    const Group& group() const { return group_; }
    void run(const SamplingPass& pass) const { kernels_.run(pass, stream_); }

    /// `values` has been validated and broadcast to the tokens, or is absent.
    template <class T>
    PerToken<T> per_token(T otherwise, const TensorView& values) {
        if (!values) {
            return {otherwise};
        }
        const TensorView column = as_column(values, tensors_.emplace_back(), stream_);
        return {otherwise, static_cast<const T*>(column.data()), column.stride(0)};
    }

    /// Uninitialised.
    KeyLists lists(std::int64_t count, std::int64_t rows, std::int64_t length);
    /// Collective. A list for each rank, from the one list that each gives.
    KeyLists gathered(const KeyLists& own);

    /// A vector of zeros.
    TensorView zeros(std::int64_t count, DType dtype);
    /// Collective, and in place.
    void sum_over_ranks(const TensorView& values) const { group_.all_reduce(values, values, stream_); }

    /// The keys as a matrix, with the rows of all lists.
    TensorView view_of(const KeyLists& lists) const;

private:
    const Group& group_;
    Stream& stream_;
    const SamplingKernels& kernels_;
    std::vector<Tensor> tensors_;
};

/// How many i64 hold `count` values of T.
template <class T>
constexpr std::int64_t words_for(std::int64_t count) {
    return count * std::int64_t{sizeof(T) / sizeof(std::int64_t)};
}

}  // namespace weft::detail

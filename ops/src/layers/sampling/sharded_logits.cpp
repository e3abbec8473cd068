#include "layers/sampling/sharded_logits.hpp"

#include <algorithm>

#include <weft/fill.hpp>

namespace weft::detail {

ShardedLogits::ShardedLogits(const Check& check, const Group& group, const Partition& vocabulary,
                             const TensorView& logits, const Shape& tokens, std::int64_t unpadded_size)
    : own(own_ids(check, group, vocabulary)),
      vocabulary_size(unpadded_size == 0 ? vocabulary.total() : unpadded_size),
      widest(vocabulary.largest_size()) {
    check.that(0 <= unpadded_size && unpadded_size <= vocabulary.total(),
               "unpadded_size is {}, but the vocabulary has {} ids", unpadded_size, vocabulary.total());
    check_logits(check, logits, tokens, own);
    own.end = std::clamp(vocabulary_size, own.begin, own.end);
    matrix = logits.as_matrix().columns({0, own.size()});
}

void describe_logits(Comparison& comparison, const Partition& vocabulary, const TensorView& logits,
                     std::int64_t unpadded_size) {
    comparison.option("vocabulary", sizes_of(vocabulary));
    comparison.option("unpadded_size", unpadded_size);
    comparison.all_tokens(logits);
}

void check_temperature(const Check& check, float temperature) {
    check.that(is_temperature(temperature), "temperature is {}, but must be finite and not negative",
               temperature);
}

KeyLists SamplingWork::lists(std::int64_t count, std::int64_t rows, std::int64_t length) {
    const Tensor& keys = tensors_.emplace_back(Shape{count * rows, length}, DType::i64, stream_);
    return {static_cast<std::int64_t*>(keys.data()), count, rows, length};
}

KeyLists SamplingWork::gathered(const KeyLists& own) {
    const KeyLists all = lists(group_.size(), own.rows, own.length);
    group_.all_gather(view_of(own), view_of(all), stream_);
    return all;
}

TensorView SamplingWork::zeros(std::int64_t count, DType dtype) {
    const TensorView& values = tensors_.emplace_back(Shape{count}, dtype, stream_);
    fill(values, 0, stream_);
    return values;
}

TensorView SamplingWork::view_of(const KeyLists& lists) const {
    return {lists.keys, DType::i64, {lists.lists * lists.rows, lists.length}, stream_.device().location()};
}

}  // namespace weft::detail

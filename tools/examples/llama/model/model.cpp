#include "model.hpp"

#include <utility>

#include <weft/copy.hpp>
#include <weft/fill.hpp>
#include <weft/linear_cross_entropy.hpp>

namespace llama {
namespace {

using weft::DType;
using weft::Stream;
using weft::Tensor;
using weft::TensorView;

weft::ColumnParallelLinear make_head(const weft::Group& group, const Config& config, DType dtype) {
    weft::ColumnLinearOptions options{.in_features = config.width,
                                      .out_features = {config.vocabulary_size},
                                      .dtype = dtype,
                                      .multiple_of = shard_multiple(config.vocabulary_size),
                                      .parameters = {.allocate = false}};
    if (config.has_quantized_head()) {
        options.parameters = config.checkpoint.column_options("lm_head").parameters;
        options.parameters.gradients = false;
    }
    return {group, options};
}

std::vector<Block> make_blocks(const weft::Group& group, const Config& config, DType dtype,
                               const TensorView& rotary_table) {
    std::vector<Block> blocks;
    while (std::ssize(blocks) < config.layers) {
        blocks.emplace_back(group, config, static_cast<int>(blocks.size()), dtype, rotary_table);
    }
    return blocks;
}

}  // namespace

Model::Model(const weft::Group& group, const Config& config, DType dtype, std::int64_t capacity,
             Stream& stream)
    : dtype_(dtype),
      is_tied_(config.is_tied),
      padding_id_(config.padding_id),
      rotary_table_(make_rotary_table(config.frequencies, config.rotary_scale, capacity, stream)),
      embedding_(group, {.vocabulary_size = config.vocabulary_size,
                         .features = config.width,
                         .dtype = dtype,
                         .multiple_of = shard_multiple(config.vocabulary_size),
                         .parameters = {.allocate = false}}),
      first_norm_(make_norm(group, config, config.width, dtype)),
      blocks_(make_blocks(group, config, dtype, rotary_table_)),
      head_(make_head(group, config, dtype)),
      vocabulary_(head_.partition()),
      layout_(stored_parameters(config)) {}

void Model::bind(const TensorView& values, const TensorView& gradients) {
    layout_.bind(values, gradients);
    if (is_tied_) {
        const weft::Parameter& table = embedding_.parameter("weight");
        head_.bind("0.weight", table.value, table.gradient);
    }
}

Tensor Model::make_cache(std::int64_t sequences, Stream& stream) const {
    const Block& block = blocks_.front();
    return {{std::ssize(blocks_), 2, sequences, rotary_table_.size(0), block.key_heads(), block.head_size()},
            cache_type(stream.device(), dtype_, block.head_size()),
            stream};
}

Activations Model::forward(const Batch& batch, Stream& stream) {
    const weft::Group& group = head_.group();
    const std::int64_t tokens = batch.ids.size(0);
    const bool trains = !batch.cache;
    const weft::ForwardOptions options{
        .total_tokens = tokens, .sequence_parallel = trains, .inference = !trains};
    const std::int64_t own_tokens =
        trains ? weft::Partition::balanced(tokens, group.size()).size(group.rank()) : tokens;

    const weft::Shape shape{own_tokens, embedding_.options().features};
    Activations saved{.embedded = {Tensor(shape, dtype_, stream), Tensor(shape, dtype_, stream)}};
    weft::ForwardOptions with_norm = options;
    with_norm.norm = saved.embedded.normed_for(&blocks_.front().qkv(), first_norm_, stream);
    saved.embedding = embedding_.forward(batch.ids, saved.embedded.sum, stream, with_norm);
    for (Block& block : blocks_) {
        const HiddenState& input = saved.blocks.empty() ? saved.embedded : saved.blocks.back().after_mlp;
        const Block* next = &block == &blocks_.back() ? nullptr : &block + 1;
        BlockActivations made = block.forward(batch, input, next, stream, options);
        if (!trains) {  // Only the newest block's result is needed.
            saved.blocks.clear();
        }
        saved.blocks.push_back(std::move(made));
    }
    return saved;
}

void Model::logits(const TensorView& rows, const TensorView& logits, Stream& stream) {
    head_.forward(rows, logits, stream, {.sequence_parallel = false, .inference = true});
}

void Model::backward(Activations& saved, const TensorView& targets, const TensorView& d_loss,
                     const TensorView& losses, bool accumulate, Stream& stream) {
    // Each further chunk of logits reads and writes the head's whole f32 gradient, so the chunks are large.
    constexpr std::int64_t logit_bytes = std::int64_t{2} << 30;
    const HiddenState d = HiddenState::like(saved.embedded.sum, stream);
    weft::linear_cross_entropy(head_, saved.result(), targets, d_loss, losses, d.normed, stream,
                               {.accumulate = accumulate, .max_logit_bytes = logit_bytes});
    while (!saved.blocks.empty()) {
        const bool is_last = saved.blocks.size() == blocks_.size();
        blocks_[saved.blocks.size() - 1].backward(saved.blocks.back(), d, is_last, accumulate, stream);
        saved.blocks.pop_back();
    }
    first_norm_.backward(saved.embedding.take_norm(), d.normed, d.sum, stream,
                         {.accumulate = accumulate, .residual_gradient = d.sum});
    // A tied head has already written to the table's gradient, so the embedding adds to it.
    backward_embedding(std::move(saved.embedding), d.sum, accumulate || is_tied_, stream);
}

/// The padding's row gets nothing from its look-ups, but keeps what a tied head has given it.
void Model::backward_embedding(weft::Saved saved, const TensorView& d_sum, bool accumulate, Stream& stream) {
    const weft::Parameter& table = embedding_.parameter("weight");
    const std::int64_t row = padding_id_.value_or(-1) - table.shard.ranges[0].begin;
    const bool is_here = row >= 0 && row < table.gradient.size(0);
    const TensorView padding = table.gradient.rows(is_here ? weft::Range{row, row + 1} : weft::Range{});
    const Tensor before(padding.shape(), padding.dtype(), stream);
    if (accumulate) {
        weft::copy(padding, before, stream);
    } else {
        weft::fill(before, 0, stream);
    }
    embedding_.backward(std::move(saved), d_sum, stream, {.accumulate = accumulate});
    weft::copy(before, padding, stream);
}

}  // namespace llama

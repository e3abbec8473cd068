#include "model.hpp"

#include <set>
#include <utility>

#include <weft/copy.hpp>
#include <weft/error.hpp>
#include <weft/fill.hpp>
#include <weft/linear_cross_entropy.hpp>
#include <weft/objects.hpp>

#include "finite.hpp"

namespace llama {
namespace {

using weft::DType;
using weft::Stream;
using weft::Tensor;
using weft::TensorView;

bool has_quantized_head(const Config& config) {
    return config.is_quantized && !config.is_tied;
}

weft::ColumnParallelLinear make_head(const weft::Group& group, const Config& config, DType dtype) {
    weft::ColumnLinearOptions options{.in_features = config.width,
                                      .out_features = {config.vocabulary_size},
                                      .dtype = dtype,
                                      .multiple_of = unit_of(config.vocabulary_size),
                                      .parameters = {.allocate = false}};
    if (has_quantized_head(config)) {
        options.parameters = config.checkpoint.column_options("lm_head").parameters;
        options.parameters.gradients = false;
    }
    return {group, options};
}

std::vector<Block> make_blocks(const weft::Group& group, const Config& config, DType dtype,
                               const TensorView& turns) {
    std::vector<Block> blocks;
    while (std::ssize(blocks) < config.layers) {
        blocks.emplace_back(group, config, static_cast<int>(blocks.size()), dtype, turns);
    }
    return blocks;
}

/// The files may hold experts one by one, or stacked. Weft checks and loads either.
bool is_of_experts(const std::string& name) {
    return name.find(".mlp.experts.") != std::string::npos;
}

/// A tensor that is left over may be an adapter, or a part of another architecture.
void check_tensors(const Config& config, const std::vector<StoredParameter>& parameters) {
    const weft::Checkpoint& checkpoint = config.checkpoint;
    std::set<std::string> used;
    for (const StoredParameter& wanted : parameters) {
        if (is_of_experts(wanted.name)) {
            continue;
        }
        const std::string& name = *used.insert(checkpoint.stored_name(wanted.name)).first;
        if (const weft::Shape shape = checkpoint.tensors().shape(name); shape != wanted.shard.global_shape) {
            throw weft::FileError("tensor '" + name + "' has shape " + to_string(shape) +
                                  ", but config.json implies " + to_string(wanted.shard.global_shape));
        }
    }
    for (const std::string& name : listed_tensors(config)) {
        // The head may be a copy of the embedding. Weft checks quantised layers' and experts' tensors itself.
        const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
        const bool is_of_moe =
            checkpoint.model_type() == "qwen3_moe" && (is_of_experts(name) || has(".mlp.gate."));
        const bool is_checked = is_of_moe || (config.keeps_quantized() && has("_proj.")) ||
                                (config.is_quantized && has("lm_head."));
        if (!used.contains(name) && !is_checked && !name.ends_with("lm_head.weight") &&
            !name.ends_with("rotary_emb.inv_freq")) {
            throw weft::FileError("tensor '" + name +
                                  "' has no place in the model that config.json describes");
        }
    }
}

}  // namespace

Model::Model(const weft::Group& group, const Config& config, DType dtype, std::int64_t capacity,
             Stream& stream)
    : dtype_(dtype),
      is_tied_(config.is_tied),
      padding_id_(config.padding_id),
      turns_(make_turns(config.frequencies, config.rotary_scale, capacity, stream)),
      embedding_(group, {.vocabulary_size = config.vocabulary_size,
                         .features = config.width,
                         .dtype = dtype,
                         .multiple_of = unit_of(config.vocabulary_size),
                         .parameters = {.allocate = false}}),
      first_norm_(make_norm(group, config, config.width, dtype)),
      blocks_(make_blocks(group, config, dtype, turns_)),
      head_(make_head(group, config, dtype)),
      vocabulary_(head_.partition()),
      layout_(stored_parameters(config)) {}

std::vector<StoredParameter> Model::stored_parameters(const Config& config) {
    std::vector<StoredParameter> stored;
    list_module(stored, "model.embed_tokens", embedding_);
    list_module(stored, "model.layers.0.input_layernorm", first_norm_);
    for (Block& block : blocks_) {
        block.list_parameters(config, stored);
    }
    if (!is_tied_ && !has_quantized_head(config)) {
        list_module(stored, "lm_head", head_, "0.");
    }
    check_tensors(config, stored);
    return stored;
}

void Model::bind(const TensorView& values, const TensorView& gradients) {
    layout_.bind(values, gradients);
    if (is_tied_) {
        const weft::Parameter& table = embedding_.parameter("weight");
        head_.bind("0.weight", table.value, table.gradient);
    }
}

void Model::load(const weft::Group& world, const Config& config, const TensorView& values, Stream& stream) {
    bind(values);
    std::vector<weft::ShardedTensor> tensors = layout_.tensors_in(values);
    std::erase_if(tensors, [](const weft::ShardedTensor& tensor) { return is_of_experts(tensor.name); });
    for (weft::ShardedTensor& tensor : tensors) {
        tensor.name = config.checkpoint.stored_name(tensor.name);
    }
    weft::load_sharded(tensors, config.checkpoint.tensors(), stream);

    std::string failure;  // Only the ranks that hold a bad scale see it, so they tell the others.
    try {
        for (const Block& block : blocks_) {
            block.load_others(config, stream);
        }
        if (has_quantized_head(config)) {
            weft::load_linear(head_, config.checkpoint, "lm_head", stream);
        }
    } catch (const weft::FileError& error) {
        failure = error.what();
    }
    for (const std::string& message : weft::all_gather_bytes(world, failure)) {
        if (!message.empty()) {
            throw weft::FileError(message);
        }
    }
    refuse_non_finite(world, layout_.tensors_in(values), stream);
}

Tensor Model::make_cache(std::int64_t sequences, Stream& stream) const {
    const Block& block = blocks_.front();
    return {{std::ssize(blocks_), 2, sequences, turns_.size(0), block.key_heads(), block.head_size()},
            cache_type(stream.device(), dtype_, block.head_size()),
            stream};
}

Trace Model::forward(const Batch& batch, Stream& stream) {
    const weft::Group& group = head_.group();
    const std::int64_t tokens = batch.ids.size(0);
    const bool trains = !batch.cache;
    const weft::ForwardOptions options{
        .total_tokens = tokens, .sequence_parallel = trains, .inference = !trains};
    const std::int64_t own_tokens =
        trains ? weft::Partition::balanced(tokens, group.size()).size(group.rank()) : tokens;

    const weft::Shape shape{own_tokens, embedding_.options().features};
    Trace trace{.embedded = {Tensor(shape, dtype_, stream), Tensor(shape, dtype_, stream)}};
    weft::ForwardOptions with_norm = options;
    with_norm.norm = trace.embedded.normed_for(&blocks_.front().qkv(), first_norm_, stream);
    trace.embedding = embedding_.forward(batch.ids, trace.embedded.sum, stream, with_norm);
    for (Block& block : blocks_) {
        const Hidden& input = trace.blocks.empty() ? trace.embedded : trace.blocks.back().after_mlp;
        const Block* next = &block == &blocks_.back() ? nullptr : &block + 1;
        BlockTrace made = block.forward(batch, input, next, stream, options);
        if (!trains) {
            trace.blocks.clear();
        }
        trace.blocks.push_back(std::move(made));
    }
    return trace;
}

void Model::logits(const TensorView& rows, const TensorView& logits, Stream& stream) {
    head_.forward(rows, logits, stream, {.sequence_parallel = false, .inference = true});
}

void Model::backward(Trace& trace, const TensorView& targets, const TensorView& d_loss,
                     const TensorView& losses, bool accumulate, Stream& stream) {
    // Each further chunk of logits reads and writes the head's whole f32 gradient, so the chunks are large.
    constexpr std::int64_t logit_bytes = std::int64_t{2} << 30;
    const Hidden d = Hidden::like(trace.embedded.sum, stream);
    weft::linear_cross_entropy(head_, trace.result(), targets, d_loss, losses, d.normed, stream,
                               {.accumulate = accumulate, .max_logit_bytes = logit_bytes});
    while (!trace.blocks.empty()) {
        const bool is_last = trace.blocks.size() == blocks_.size();
        blocks_[trace.blocks.size() - 1].backward(trace.blocks.back(), d, is_last, accumulate, stream);
        trace.blocks.pop_back();
    }
    first_norm_.backward(trace.embedding.take_norm(), d.normed, d.sum, stream,
                         {.accumulate = accumulate, .residual_gradient = d.sum});
    backward_embedding(std::move(trace.embedding), d.sum, accumulate || is_tied_, stream);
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

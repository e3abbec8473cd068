#include "block.hpp"

#include <numeric>
#include <utility>

#include <weft/copy.hpp>

namespace llama {
namespace {

using std::int64_t;
using weft::DType;
using weft::Stream;
using weft::Tensor;
using weft::TensorView;

std::string block_name(int index) {
    return "model.layers." + std::to_string(index) + ".";
}

/// Quantised projections keep their weights themselves.
template <class Options>
Options adapted(Options options, const Config& config, DType dtype) {
    options.dtype = dtype;
    options.parameters.gradients = false;
    if (config.format_to_load) {
        options.parameters.formats = {*config.format_to_load};
        options.parameters.dtype = dtype;
    } else if (!config.is_quantized) {
        options.parameters = {.allocate = false};
    }
    return options;
}

weft::RowParallelLinear make_output(const weft::ColumnParallelLinear& qkv, const Config& config, int index) {
    weft::LinearOptions options = adapted(
        config.checkpoint.row_options(block_name(index) + "self_attn.o_proj"), config, qkv.options().dtype);
    options.in_features = qkv.options().out_features[0];
    options.out_features = config.width;
    options.bias = config.output_bias || (config.is_quantized && options.bias);  // GPTQ may store zeros.
    options.features = qkv.features(0);
    return {qkv.group(), options};
}

std::variant<weft::ParallelMlp, weft::ParallelMoe> make_mlp(const weft::Group& group, const Config& config,
                                                            int index, DType dtype) {
    if (config.checkpoint.has_experts(index)) {
        weft::MoeOptions options = adapted(config.checkpoint.moe_options(index), config, dtype);
        options.f32_router = false;
        return weft::ParallelMoe(group, options);
    }
    weft::MlpOptions options = adapted(config.checkpoint.mlp_options(index), config, dtype);
    options.multiple_of = unit_of(options.hidden_features);
    return weft::ParallelMlp(group, options);
}

/// The keys (0) or the values (1) of one layer.
TensorView part_of_cache(const TensorView& cache, int layer, int part) {
    return cache.rows({layer, layer + 1})
        .slice(1, {part, part + 1})
        .reshaped({cache.size(2), cache.size(3), cache.size(4), cache.size(5)});
}

}  // namespace

Hidden Hidden::like(const TensorView& other, Stream& stream) {
    return {Tensor(other.shape(), other.dtype(), stream), Tensor(other.shape(), other.dtype(), stream)};
}

int64_t unit_of(int64_t features) {
    return std::gcd(features, 8);
}

weft::Norm make_norm(const weft::Group& group, const Config& config, int64_t features, DType dtype) {
    return {group,
            {.features = features,
             .epsilon = config.norm_epsilon,
             .dtype = dtype,
             .parameters = {.allocate = false}}};
}

Block::Block(const weft::Group& group, const Config& config, int index, DType dtype, const TensorView& turns)
    : index_(index),
      head_size_(config.head_size),
      attention_{.turns = turns, .window = window_of(config, index)},
      qkv_(group, adapted(config.checkpoint.qkv_options(index), config, dtype)),
      output_(make_output(qkv_, config, index)),
      mlp_norm_(make_norm(group, config, config.width, dtype)),
      mlp_(make_mlp(group, config, index, dtype)),
      next_norm_(make_norm(group, config, config.width, dtype)) {
    while (config.has_head_norms && head_norms_.size() < 2) {
        head_norms_.push_back(make_norm(group, config, head_size_, dtype));
    }
}

void Block::list_parameters(const Config& config, std::vector<StoredParameter>& stored) {
    const std::string name = block_name(index_);
    if (!head_norms_.empty()) {
        list_module(stored, name + "self_attn.q_norm", head_norms_[0]);
        list_module(stored, name + "self_attn.k_norm", head_norms_[1]);
    }
    list_module(stored, name + "post_attention_layernorm", mlp_norm_);
    list_module(stored,
                index_ + 1 < config.layers ? block_name(index_ + 1) + "input_layernorm" : "model.norm",
                next_norm_);
    if (config.keeps_quantized()) {
        return;
    }

    if (config.has_fused_tensors) {
        list_fused(stored, name + "self_attn.qkv_proj.weight", qkv_, {"0.weight", "1.weight", "2.weight"});
    } else {
        list_module(stored, name + "self_attn.q_proj", qkv_, "0.");
        list_module(stored, name + "self_attn.k_proj", qkv_, "1.");
        list_module(stored, name + "self_attn.v_proj", qkv_, "2.");
    }
    list_module(stored, name + "self_attn.o_proj", output_);
    if (auto* moe = std::get_if<weft::ParallelMoe>(&mlp_)) {
        list_module(stored, name + "mlp.gate", *moe, "router.");
        list_fused(stored, name + "mlp.experts.gate_up_proj", *moe, {"gate.weight", "up.weight"});
        list_fused(stored, name + "mlp.experts.down_proj", *moe, {"down.weight"});
        return;
    }
    auto& mlp = std::get<weft::ParallelMlp>(mlp_);
    if (config.has_fused_tensors) {
        list_fused(stored, name + "mlp.gate_up_proj.weight", mlp, {"gate.weight", "up.weight"});
        std::swap(stored.back(), stored[stored.size() - 2]);  // In memory, the gate follows up.
    } else {
        list_module(stored, name + "mlp.up_proj", mlp, "up.");
        list_module(stored, name + "mlp.gate_proj", mlp, "gate.");
    }
    list_module(stored, name + "mlp.down_proj", mlp, "down.");
}

void Block::load_others(const Config& config, Stream& stream) const {
    if (config.keeps_quantized()) {
        weft::load_qkv(qkv_, config.checkpoint, index_, stream);
        weft::load_linear(output_, config.checkpoint, block_name(index_) + "self_attn.o_proj", stream);
    }
    if (const auto* moe = std::get_if<weft::ParallelMoe>(&mlp_)) {
        weft::load_moe(*moe, config.checkpoint, index_, stream);
    } else if (config.keeps_quantized()) {
        weft::load_mlp(std::get<weft::ParallelMlp>(mlp_), config.checkpoint, index_, stream);
    }
}

/// Side by side in one matrix, so that their GEMMs merge. But a norm of heads needs each to be contiguous.
Projections Block::make_projections(int64_t tokens, Stream& stream) const {
    const int64_t keys = qkv_.features(0).size();
    const int64_t values = keys + qkv_.features(1).size();
    const int64_t width = values + qkv_.features(2).size();
    Projections made{Tensor({tokens * width}, qkv_.options().dtype, stream)};
    for (const weft::Range part : {weft::Range{0, keys}, {keys, values}, {values, width}}) {
        made.matrices.push_back(
            head_norms_.empty()
                ? made.memory.reshaped({tokens, width}).columns(part)
                : made.memory.rows({tokens * part.begin, tokens * part.end}).reshaped({tokens, part.size()}));
    }
    return made;
}

/// As attention takes it.
TensorView Block::in_heads(const TensorView& matrix, int64_t length) const {
    return matrix.reshaped({matrix.size(0) / length, length, matrix.size(1) / head_size_, head_size_});
}

/// As a norm of heads takes it.
TensorView Block::head_rows(const TensorView& matrix) const {
    return matrix.reshaped({matrix.element_count() / head_size_, head_size_});
}

void Block::attend_to(const Batch& batch, BlockTrace& trace, Stream& stream) {
    std::vector<TensorView> inputs = trace.projected.matrices;
    for (std::size_t j = 0; j < head_norms_.size(); ++j) {
        const Tensor& normed = trace.normed_heads.emplace_back(inputs[j].shape(), inputs[j].dtype(), stream);
        trace.head_norms.push_back(
            head_norms_[j].forward(head_rows(inputs[j]), head_rows(normed), stream,
                                   {.inference = static_cast<bool>(batch.cache), .sharded_rows = true}));
        inputs[j] = normed;
    }
    const int64_t length = batch.length;
    const Qkv qkv{in_heads(inputs[0], length), in_heads(inputs[1], length), in_heads(inputs[2], length)};
    const TensorView context = in_heads(trace.context, length);
    if (!batch.cache) {
        trace.attended = qkv;
        trace.attention = attend(qkv, context, stream, attention_);
        return;
    }
    const KvCache cache{part_of_cache(batch.cache, index_, 0), part_of_cache(batch.cache, index_, 1)};
    if (batch.positions) {
        attend_next(qkv, batch.positions, cache, context, stream, attention_);
    } else {
        attend(qkv, context, stream, attention_);
        weft::copy(qkv.keys, cache.keys.slice(1, {0, length}), stream);
        weft::copy(qkv.values, cache.values.slice(1, {0, length}), stream);
    }
}

BlockTrace Block::forward(const Batch& batch, const Hidden& input, const Block* next, Stream& stream,
                          weft::ForwardOptions options) {
    const int64_t tokens = batch.ids.size(0);
    BlockTrace trace{.projected = make_projections(tokens, stream),
                     .context = Tensor({tokens, qkv_.features(0).size()}, input.sum.dtype(), stream),
                     .after_attention = Hidden::like(input.sum, stream),
                     .after_mlp = Hidden::like(input.sum, stream)};
    options.quantized_x = input.fp8.get();
    trace.qkv = qkv_.forward(input.normed, trace.projected.matrices, stream, options);
    attend_to(batch, trace, stream);

    // Each of these adds its result to the residual stream, and norms the sum.
    Hidden& middle = trace.after_attention;
    options.residual = input.sum;
    options.norm = middle.normed_for(std::get_if<weft::ParallelMlp>(&mlp_), mlp_norm_, stream);
    trace.output = output_.forward(trace.context, middle.sum, stream, options);
    options.residual = middle.sum;
    options.quantized_x = middle.fp8.get();
    options.norm = trace.after_mlp.normed_for(next != nullptr ? &next->qkv_ : nullptr, next_norm_, stream);
    trace.mlp = std::visit(
        [&](auto& mlp) { return mlp.forward(middle.normed, trace.after_mlp.sum, stream, options); }, mlp_);
    return trace;
}

void Block::backward(BlockTrace& trace, const Hidden& d, bool is_last, bool accumulate, Stream& stream) {
    const weft::BackwardOptions options{.accumulate = accumulate};
    const weft::BackwardOptions rejoining{.accumulate = accumulate, .residual_gradient = d.sum};
    next_norm_.backward(trace.mlp.take_norm(), d.normed, d.sum, stream, is_last ? options : rejoining);
    std::visit([&](auto& mlp) { mlp.backward(std::move(trace.mlp), d.sum, d.normed, stream, options); },
               mlp_);
    mlp_norm_.backward(trace.output.take_norm(), d.normed, d.sum, stream, rejoining);

    const Tensor d_context(trace.context.shape(), trace.context.dtype(), stream);
    output_.backward(std::move(trace.output), d.sum, d_context, stream, options);
    const int64_t length = trace.attended.keys.size(1);
    const Projections d_projected = make_projections(d_context.size(0), stream);
    const std::vector<TensorView>& d_qkv = d_projected.matrices;
    attend_backward(trace.attended, in_heads(trace.context, length), trace.attention,
                    in_heads(d_context, length),
                    {in_heads(d_qkv[0], length), in_heads(d_qkv[1], length), in_heads(d_qkv[2], length)},
                    stream, attention_);
    for (std::size_t j = 0; j < head_norms_.size(); ++j) {
        head_norms_[j].backward(std::move(trace.head_norms[j]), head_rows(d_qkv[j]), head_rows(d_qkv[j]),
                                stream, options);
    }
    qkv_.backward(std::move(trace.qkv), d_qkv, d.normed, stream, options);
}

}  // namespace llama

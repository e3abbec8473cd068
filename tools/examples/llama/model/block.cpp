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

/// Plain weights get no memory here, since FlatLayout binds them. Quantised ones keep their own.
template <class Options>
Options for_this_model(Options options, const Config& config, DType dtype) {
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
    weft::LinearOptions options = for_this_model(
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
        weft::MoeOptions options = for_this_model(config.checkpoint.moe_options(index), config, dtype);
        options.f32_router = false;
        return weft::ParallelMoe(group, options);
    }
    weft::MlpOptions options = for_this_model(config.checkpoint.mlp_options(index), config, dtype);
    options.multiple_of = shard_multiple(options.hidden_features);
    return weft::ParallelMlp(group, options);
}

/// The keys (0) or the values (1) of one layer.
TensorView part_of_cache(const TensorView& cache, int layer, int part) {
    return cache.rows({layer, layer + 1})
        .slice(1, {part, part + 1})
        .reshaped({cache.size(2), cache.size(3), cache.size(4), cache.size(5)});
}

}  // namespace

HiddenState HiddenState::like(const TensorView& other, Stream& stream) {
    return {Tensor(other.shape(), other.dtype(), stream), Tensor(other.shape(), other.dtype(), stream)};
}

int64_t shard_multiple(int64_t features) {
    return std::gcd(features, 8);
}

weft::Norm make_norm(const weft::Group& group, const Config& config, int64_t features, DType dtype) {
    return {group,
            {.features = features,
             .epsilon = config.norm_epsilon,
             .dtype = dtype,
             .parameters = {.allocate = false}}};
}

Block::Block(const weft::Group& group, const Config& config, int index, DType dtype,
             const TensorView& rotary_table)
    : index_(index),
      head_size_(config.head_size),
      attention_{.rotary_table = rotary_table, .window = window_of(config, index)},
      qkv_(group, for_this_model(config.checkpoint.qkv_options(index), config, dtype)),
      output_(make_output(qkv_, config, index)),
      mlp_norm_(make_norm(group, config, config.width, dtype)),
      mlp_(make_mlp(group, config, index, dtype)),
      next_norm_(make_norm(group, config, config.width, dtype)) {
    while (config.has_head_norms && head_norms_.size() < 2) {
        head_norms_.push_back(make_norm(group, config, head_size_, dtype));
    }
}

/// Side by side in one matrix, so that their GEMMs merge. But a norm of heads needs each to be contiguous.
Projections Block::make_projections(int64_t tokens, Stream& stream) const {
    const int64_t keys_begin = qkv_.features(0).size();
    const int64_t values_begin = keys_begin + qkv_.features(1).size();
    const int64_t width = values_begin + qkv_.features(2).size();
    Projections made{Tensor({tokens * width}, qkv_.options().dtype, stream)};
    for (const weft::Range part :
         {weft::Range{0, keys_begin}, {keys_begin, values_begin}, {values_begin, width}}) {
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

void Block::attend_to(const Batch& batch, BlockActivations& saved, Stream& stream) {
    std::vector<TensorView> inputs = saved.projected.matrices;
    for (std::size_t j = 0; j < head_norms_.size(); ++j) {
        const Tensor& normed = saved.normed_heads.emplace_back(inputs[j].shape(), inputs[j].dtype(), stream);
        saved.head_norms.push_back(
            head_norms_[j].forward(head_rows(inputs[j]), head_rows(normed), stream,
                                   {.inference = static_cast<bool>(batch.cache), .sharded_rows = true}));
        inputs[j] = normed;
    }
    const int64_t length = batch.length;
    const Qkv qkv{in_heads(inputs[0], length), in_heads(inputs[1], length), in_heads(inputs[2], length)};
    const TensorView context = in_heads(saved.context, length);
    if (!batch.cache) {
        saved.attended = qkv;
        saved.attention = attend(qkv, context, stream, attention_);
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

BlockActivations Block::forward(const Batch& batch, const HiddenState& input, const Block* next,
                                Stream& stream, weft::ForwardOptions options) {
    const int64_t tokens = batch.ids.size(0);
    BlockActivations saved{.projected = make_projections(tokens, stream),
                           .context = Tensor({tokens, qkv_.features(0).size()}, input.sum.dtype(), stream),
                           .after_attention = HiddenState::like(input.sum, stream),
                           .after_mlp = HiddenState::like(input.sum, stream)};
    options.quantized_x = input.fp8.get();
    saved.qkv = qkv_.forward(input.normed, saved.projected.matrices, stream, options);
    attend_to(batch, saved, stream);

    // output_ and mlp_ each reduce over the ranks, add the residual and norm the sum, in one call.
    HiddenState& middle = saved.after_attention;
    options.residual = input.sum;
    options.quantized_x = nullptr;
    options.norm = middle.normed_for(std::get_if<weft::ParallelMlp>(&mlp_), mlp_norm_, stream);
    saved.output = output_.forward(saved.context, middle.sum, stream, options);
    options.residual = middle.sum;
    options.quantized_x = middle.fp8.get();
    options.norm = saved.after_mlp.normed_for(next != nullptr ? &next->qkv_ : nullptr, next_norm_, stream);
    saved.mlp = std::visit(
        [&](auto& mlp) { return mlp.forward(middle.normed, saved.after_mlp.sum, stream, options); }, mlp_);
    return saved;
}

/// Forward in reverse, in place. Each norm adds its gradient to d.sum, which is then the dy of the layer
/// before it. That layer writes its dx to d.normed. take_norm() gives what a fused norm has saved.
void Block::backward(BlockActivations& saved, const HiddenState& d, bool is_last, bool accumulate,
                     Stream& stream) {
    const weft::BackwardOptions options{.accumulate = accumulate};
    const weft::BackwardOptions adding_to_sum{.accumulate = accumulate, .residual_gradient = d.sum};
    next_norm_.backward(saved.mlp.take_norm(), d.normed, d.sum, stream, is_last ? options : adding_to_sum);
    std::visit([&](auto& mlp) { mlp.backward(std::move(saved.mlp), d.sum, d.normed, stream, options); },
               mlp_);
    mlp_norm_.backward(saved.output.take_norm(), d.normed, d.sum, stream, adding_to_sum);

    const Tensor d_context(saved.context.shape(), saved.context.dtype(), stream);
    output_.backward(std::move(saved.output), d.sum, d_context, stream, options);
    const int64_t length = saved.attended.keys.size(1);
    const Projections d_projected = make_projections(d_context.size(0), stream);
    const std::vector<TensorView>& d_qkv = d_projected.matrices;
    attend_backward(saved.attended, in_heads(saved.context, length), saved.attention,
                    in_heads(d_context, length),
                    {in_heads(d_qkv[0], length), in_heads(d_qkv[1], length), in_heads(d_qkv[2], length)},
                    stream, attention_);
    for (std::size_t j = 0; j < head_norms_.size(); ++j) {
        head_norms_[j].backward(std::move(saved.head_norms[j]), head_rows(d_qkv[j]), head_rows(d_qkv[j]),
                                stream, options);
    }
    qkv_.backward(std::move(saved.qkv), d_qkv, d.normed, stream, options);
}

}  // namespace llama

// Which tensor of a checkpoint each parameter comes from. Plain weights go into the caller's flat buffer.
// Weft's own loaders fill the quantised projections and the experts.

#include <set>
#include <utility>

#include <weft/error.hpp>
#include <weft/objects.hpp>

#include "../kernels/finite.hpp"
#include "model.hpp"

namespace llama {
namespace {

using weft::Stream;
using weft::TensorView;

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

std::vector<StoredParameter> Model::stored_parameters(const Config& config) {
    std::vector<StoredParameter> stored;
    list_module(stored, "model.embed_tokens", embedding_);
    list_module(stored, block_name(0) + "input_layernorm", first_norm_);
    for (Block& block : blocks_) {
        block.list_parameters(config, stored);
    }
    if (!is_tied_ && !config.has_quantized_head()) {
        list_module(stored, "lm_head", head_, "0.");
    }
    check_tensors(config, stored);
    return stored;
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
        if (config.has_quantized_head()) {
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

}  // namespace llama

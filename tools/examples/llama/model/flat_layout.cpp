#include "flat_layout.hpp"

#include <algorithm>
#include <utility>

#include <weft/fill.hpp>

namespace llama {

void list_module(std::vector<StoredParameter>& stored, const std::string& module, weft::Layer& layer,
                 const std::string& own) {
    for (const char* kind : {"weight", "bias"}) {
        if (const weft::Parameter* parameter = layer.find_parameter(own + kind)) {
            stored.push_back({module + "." + kind, &layer, parameter, parameter->shard});
        }
    }
}

void list_fused(std::vector<StoredParameter>& stored, const std::string& name, weft::Layer& layer,
                const std::vector<std::string>& own) {
    std::int64_t total = 0;
    for (const std::string& weight : own) {
        total += layer.parameter(weight).shard.global_shape[-2];
    }
    std::int64_t before = 0;
    for (const std::string& weight : own) {
        const weft::Parameter& parameter = layer.parameter(weight);
        weft::Shard shard = parameter.shard;
        weft::Range& outputs = shard.ranges[shard.ranges.size() - 2];
        outputs = {before + outputs.begin, before + outputs.end};
        before += std::exchange(shard.global_shape[-2], total);
        stored.push_back({name, &layer, &parameter, shard});
    }
}

FlatLayout::FlatLayout(std::vector<StoredParameter> parameters) : parameters_(std::move(parameters)) {
    constexpr std::int64_t alignment = 8;  // 16 bytes of bf16, which the fastest GEMMs need.
    // Replicas go last. Vectors are kept from between Q, K and V, and up and gate, so that their GEMMs merge.
    std::ranges::stable_sort(parameters_, {}, [](const StoredParameter& stored) {
        const weft::Shard& shard = stored.shard;
        return std::pair(shard.replica_index != 0, shard.global_shape.axes() == 1);
    });
    for (const StoredParameter& stored : parameters_) {
        const weft::Shard& shard = stored.shard;
        places_.push_back({size_, size_ + shard.local_shape().element_count()});
        size_ = (places_.back().end + alignment - 1) / alignment * alignment;
        if (shard.replica_index == 0) {
            originals_.end = size_;
        }
    }
}

weft::Tensor FlatLayout::make_buffer(weft::DType dtype, weft::Stream& stream) const {
    weft::Tensor buffer({size_}, dtype, stream);
    weft::fill(buffer, 0, stream);
    return buffer;
}

void FlatLayout::bind(const weft::TensorView& values, const weft::TensorView& gradients) const {
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
        const StoredParameter& stored = parameters_[index];
        stored.layer->bind(stored.parameter->name, view_of(index, values), view_of(index, gradients));
    }
}

std::vector<weft::ShardedTensor> FlatLayout::tensors_in(const weft::TensorView& buffer,
                                                        const std::string& prefix) const {
    std::vector<weft::ShardedTensor> tensors;
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
        const StoredParameter& stored = parameters_[index];
        tensors.push_back({prefix + stored.name, view_of(index, buffer), stored.shard});
    }
    return tensors;
}

weft::TensorView FlatLayout::view_of(std::size_t index, const weft::TensorView& buffer) const {
    return buffer.rows(places_[index]).reshaped(parameters_[index].shard.local_shape());
}

}  // namespace llama

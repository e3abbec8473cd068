#include "flat_layout.hpp"

#include <algorithm>
#include <utility>

#include <weft/fill.hpp>

namespace llama {

FlatLayout::FlatLayout(std::vector<StoredParameter> parameters) : parameters_(std::move(parameters)) {
    constexpr std::int64_t alignment = 8;  // 16 bytes of bf16, which the fastest GEMMs need.
    // Replicas go last. Vectors are kept from between Q, K and V, and up and gate, so that their GEMMs merge.
    std::ranges::stable_sort(parameters_, {}, [](const StoredParameter& stored) {
        const weft::Shard& shard = stored.parameter->shard;
        return std::pair(shard.replica_index != 0, shard.global_shape.axes() == 1);
    });
    for (const StoredParameter& stored : parameters_) {
        const weft::Shard& shard = stored.parameter->shard;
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
        tensors.push_back({prefix + stored.name, view_of(index, buffer), stored.parameter->shard});
    }
    return tensors;
}

weft::TensorView FlatLayout::view_of(std::size_t index, const weft::TensorView& buffer) const {
    return buffer.rows(places_[index]).reshaped(parameters_[index].parameter->shard.local_shape());
}

}  // namespace llama

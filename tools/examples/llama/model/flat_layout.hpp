#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <weft/layer.hpp>
#include <weft/sharded_files.hpp>

namespace llama {

/// A layer's parameter, under the name that checkpoints give it.
struct StoredParameter {
    std::string name;
    weft::Layer* layer;
    const weft::Parameter* parameter;
    weft::Shard shard;  ///< Its place in the tensor of that name, which may hold other parameters too.
};

/// Adds a module's weight, and its bias if it has one. `own` starts their names in the layer.
void list_module(std::vector<StoredParameter>& stored, const std::string& module, weft::Layer& layer,
                 const std::string& own = "");
/// Adds weights that are stored as one tensor, with their output features in the order of `own`.
void list_fused(std::vector<StoredParameter>& stored, const std::string& name, weft::Layer& layer,
                const std::vector<std::string>& own);

/// The places of this rank's parameters in one flat buffer. Weights, gradients and the optimiser's moments
/// each have such a buffer, so that one call updates, reduces or casts them all.
class FlatLayout {
public:
    explicit FlatLayout(std::vector<StoredParameter> parameters);

    std::int64_t size() const { return size_; }
    /// The part that is no replica of another rank's, and so counts towards a norm over all ranks.
    weft::Range originals() const { return originals_; }

    /// Zeros, as the gaps between parameters must be.
    weft::Tensor make_buffer(weft::DType dtype, weft::Stream& stream) const;
    /// Has the layers work in these buffers. `gradients` may be absent.
    void bind(const weft::TensorView& values, const weft::TensorView& gradients) const;
    /// Each parameter's part of `buffer`, to load or to save.
    std::vector<weft::ShardedTensor> tensors_in(const weft::TensorView& buffer,
                                                const std::string& prefix = "") const;

private:
    weft::TensorView view_of(std::size_t index, const weft::TensorView& buffer) const;

    std::vector<StoredParameter> parameters_;
    std::vector<weft::Range> places_;  // One for each parameter.
    weft::Range originals_;
    std::int64_t size_ = 0;
};

}  // namespace llama

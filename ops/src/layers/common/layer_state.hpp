#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layers/common/descriptions.hpp"
#include "layers/common/parameter_store.hpp"

namespace weft::detail {

/// Tells apart the owners of saved states. Unlike an address, it is never reused.
std::uint64_t new_identity();

/// The parameters behind a Layer.
class LayerState {
public:
    /// `describe_options` adds the layer's own options, all but its working type and its ParameterOptions.
    LayerState(const Check& check, const LayerKind& kind, Group group, DType dtype,
               const std::vector<LinearBlock>& blocks, const ParameterOptions& options,
               std::function<void(Comparison&)> describe_options);
    LayerState(const LayerState&) = delete;
    LayerState& operator=(const LayerState&) = delete;
    ~LayerState();

    const Group& group() const { return group_; }
    const std::vector<Parameter>& parameters() const { return store_.parameters(); }
    /// The same views for the free functions, one per LinearSpec in order.
    const std::vector<LinearTensors>& linears() const { return store_.linears(); }
    /// The part of the whole [out, in] weight that one of linears() holds, in elements.
    const Shard& weight_shard(std::size_t linear) const { return store_.weight_shard(linear); }

    const Parameter* find(std::string_view name) const;
    const Parameter& get(std::string_view name) const;
    void bind(std::string_view name, const TensorView& value, const TensorView& gradient);

    /// Comes before the free function for forward, whose result goes through adopt().
    void begin_forward(const TensorView& x, Stream& stream, std::string_view name = "x");
    /// The same without the checking mode, for a call that has this layer among others and describe()s it.
    void join_forward(const TensorView& x, Stream& stream, std::string_view name = "x");
    /// The same for a forward that communicates nothing.
    void begin_local_forward(const TensorView& x, Stream& stream, std::string_view name = "x");
    /// Adds what it was constructed with.
    void describe(Comparison& comparison) const;
    Saved adopt(Saved saved) const;
    /// Comes before the free function for backward.
    void begin_backward(const Saved& saved, Stream& stream);
    /// The same for a backward that communicates nothing.
    void begin_local_backward(const Saved& saved, Stream& stream);
    /// Makes destruction wait for a stream that uses the parameters. The functions above call it.
    void remember(Stream& stream);

private:
    void check_own(const Saved& saved, const Stream& stream) const;

    LayerKind kind_;
    Group group_;
    DType dtype_;
    ParameterOptions options_;
    std::function<void(Comparison&)> describe_options_;
    std::uint64_t identity_;
    ParameterStore store_;
    std::vector<std::weak_ptr<StreamBackend>> streams_;  // Those that may still be using the parameters.
};

}  // namespace weft::detail

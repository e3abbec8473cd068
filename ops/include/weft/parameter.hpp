#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <weft/partition.hpp>
#include <weft/shard.hpp>
#include <weft/stream.hpp>
#include <weft/tensor.hpp>
#include <weft/weight_format.hpp>

namespace weft {

/// The order of a weight's axes. PyTorch's is out_in.
enum class WeightLayout : std::uint8_t { out_in, in_out };

/// This rank's part of one weight or bias. The views and the shard are all in the layer's WeightLayout.
struct Parameter {
    std::string name{};     ///< Within its layer, such as "up.weight".
    TensorView value{};     ///< In the shard's local shape.
    TensorView gradient{};  ///< Absent if it is not wanted.
    Shard shard{};          ///< Its place in the whole tensor.
};

/// Fans are those of the whole weight, so a seed gives the same one at every world size and in both layouts.
enum class Initializer : std::uint8_t {
    xavier,   ///< Normal weights of variance 2 / (in + out), and zero biases.
    uniform,  ///< Weights and biases uniform within 1 / sqrt(in) of zero.
    none,     ///< Leaves the values uninitialised, for a checkpoint to fill.
};

/// A low-rank adapter (LoRA) of one weight: it adds scale * x lora_a' lora_b' to the weight's output.
/// Whatever the layer's Initializer, lora_b starts at zero, and lora_a uniform within 1 / sqrt(in) of zero.
/// A custom_initializer must fill both itself.
struct LoraOptions {
    std::int64_t rank = 0;     ///< 0 is no adapter.
    float scale = 1;           ///< In PEFT's terms, lora_alpha / r.
    bool gradients = true;     ///< False allocates none, for inference.
    DType dtype = DType::f32;  ///< f32 or the working type, of the factors and their gradients.
};

/// How a layer holds its parameters. Gradients that it allocates start at zero.
struct ParameterOptions {
    WeightLayout layout = WeightLayout::out_in;  ///< Of the weights, their gradients and their shards.
    /// The layer's working type (the default) or f32. Each call casts f32 weights, and keeps no copy.
    std::optional<DType> dtype{};
    /// The working type or f32. By default that of the parameters.
    std::optional<DType> gradient_dtype{};
    bool gradients = true;  ///< False allocates none: for inference, or a frozen layer.
    bool allocate = true;   ///< False allocates nothing at all. Layer::bind every parameter before use.
    Initializer initializer = Initializer::xavier;  ///< The first values.
    std::uint64_t seed = 0;  ///< Pass the same one on all ranks, and another to each layer.
    /// Replaces `initializer`. Called once per parameter, to queue work on the stream that fills its value.
    std::function<void(const Parameter& parameter, Stream& stream)> custom_initializer{};
    /// Keeps the weights quantised: one format for all, or one for each in the order of Layer::parameters().
    /// A quantised weight is frozen, so it needs `gradients = false`, and the layout out_in. Its scales are
    /// further parameters, named like it with "weight_scale", "weight_zero_point" and "input_scale".
    std::vector<WeightFormat> formats{};
    /// For the linear layers and the MLP: one for all weights, or one for each. An adapter is two further
    /// parameters, "lora_a" [rank, in] and "lora_b" [out, rank] in either layout.
    /// With `gradients = false` the base is frozen, and only they train.
    std::vector<LoraOptions> adapters{};
    /// Splits features, ids and experts in whole slices, as GemmPolicy::invariant needs of a row-parallel
    /// layer, an MLP and a mixture of experts. `kv_heads` still decide their own split.
    bool whole_slices = false;
};

/// Each rank's features when they are split in whole slices. Throws InvalidArgument for more than 8 ranks.
Partition slice_partition(std::int64_t features, int ranks);

/// This rank's part of y = x weight' + bias, for the free functions under the layers. Each tensor is in the
/// working type or f32, with any strides: pass transposed() views of what is stored [in, out].
/// All ranks leave out the same tensors. Only backward uses the gradients, and it skips absent ones.
struct LinearTensors {
    TensorView weight{};           ///< [out, in]. Required.
    TensorView bias{};             ///< [out]
    TensorView weight_gradient{};  ///< Output [out, in].
    TensorView bias_gradient{};    ///< Output [out].
    /// For a column-parallel weight only: splits the group's ranks into runs that hold the same rows of it.
    std::optional<Partition> replicas{};
    /// Of the weight. A quantised one has the type and the shape that its format gives, and no gradient.
    WeightFormat format{};
    TensorView weight_scale{};       ///< [blocks along out, blocks along in]. With a quantised weight only.
    TensorView weight_zero_point{};  ///< If the format has ZeroPoints.
    TensorView input_scale{};        ///< f32 [1], for InputScaling::fixed.
    /// An adapter, as LoraOptions describes it: [rank, in] and [out, rank]. The factor that lacks the
    /// weight's split axis is the same on all ranks, and all get the same bits of its whole gradient.
    TensorView lora_a{};
    TensorView lora_b{};           ///< Present exactly if lora_a is.
    float lora_scale = 1;          ///< As LoraOptions::scale.
    TensorView lora_a_gradient{};  ///< Output, shaped like lora_a.
    TensorView lora_b_gradient{};  ///< Output, shaped like lora_b.
    /// For a weight whose input features are split as slice_partition() does: their number over all ranks.
    /// On several ranks, GemmPolicy::invariant refuses such a weight without it.
    std::int64_t sliced_features = 0;
};

}  // namespace weft

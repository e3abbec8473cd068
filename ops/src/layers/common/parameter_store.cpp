#include "layers/common/parameter_store.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <weft/fill.hpp>

#include "layers/common/quantize_weight.hpp"
#include "layers/common/weights.hpp"

namespace weft::detail {
namespace {

void check_parameter_type(const Check& check, std::string_view name, DType dtype, DType working) {
    check.that(dtype == working || dtype == DType::f32, "{} is {}, but must be f32 or the working type, {}",
               name, dtype, working);
}

/// Fills the [out, in] weight that `shard` describes, or its bias; or that part of each in a `stack`.
void fill_initial(const TensorView& value, const Shard& shard, const std::optional<Shard>& stack,
                  Initializer initializer, std::uint64_t seed, Stream& stream) {
    const bool is_bias = value.axes() == (stack ? 2 : 1);
    const auto out = static_cast<float>(shard.global_shape[0]);
    const auto in = static_cast<float>(shard.global_shape[1]);
    const RandomOptions random{
        .seed = seed,
        .shard = stacked(stack, is_bias ? Shard::along({shard.global_shape[0]}, 0, shard.ranges[0]) : shard)};
    if (initializer == Initializer::uniform) {
        const float bound = 1 / std::sqrt(in);
        fill_uniform(value, -bound, bound, stream, random);
    } else if (is_bias) {
        fill(value, 0, stream);
    } else {
        fill_normal(value, 0, std::sqrt(2 / (in + out)), stream, random);
    }
}

const LoraOptions& adapter_of(const ParameterOptions& options, std::size_t linear) {
    return options.adapters[options.adapters.size() == 1 ? 0 : linear];
}

}  // namespace

ParameterStore::ParameterStore(const Check& check, const Group& group, DType dtype,
                               const std::vector<LinearBlock>& blocks, const ParameterOptions& options)
    : dtype_(dtype), layout_(options.layout) {
    check.that(is_compute_type(dtype), "dtype is {}, but must be f32, f16 or bf16", dtype);
    check_parameter_type(check, "parameters.dtype", options.dtype.value_or(dtype), dtype);
    check_parameter_type(check, "parameters.gradient_dtype", options.gradient_dtype.value_or(dtype), dtype);
    std::size_t weights = 0;
    for (const LinearBlock& block : blocks) {
        weights += block.size();
    }
    check.that(options.adapters.size() <= 1 || options.adapters.size() == weights,
               "parameters.adapters has {} entries, but needs 1, or one for each of the {} weights",
               options.adapters.size(), weights);
    bool has_quantized = false;
    for (const LinearBlock& block : blocks) {
        for (const LinearSpec& spec : block) {
            if (is_quantized(spec.format)) {
                has_quantized = true;
                check.that(!options.gradients || !options.allocate,
                           "{}weight is quantised, and so has no gradient: set parameters.gradients to false",
                           spec.prefix);
                check.that(layout_ == WeightLayout::out_in,
                           "{}weight is quantised, so its layout must be out_in", spec.prefix);
            }
            declare(check, group, spec);
            if (!options.adapters.empty()) {
                declare_adapter(check, group, spec, adapter_of(options, linears_.size() - 1));
            }
        }
    }
    check.that(has_quantized || std::ranges::none_of(options.formats, is_quantized),
               "parameters.formats is set, but this layer takes no quantised weight");
    if (!options.allocate) {
        return;
    }
    Stream stream = group.device().make_stream();
    std::size_t first = 0;
    for (const LinearBlock& block : blocks) {
        if (block.front().stack) {
            allocate_stack(first, options, stream);
        } else if (!block.front().is_lone_bias) {
            allocate(first, block, options, stream);
        }
        first += block.size();
    }
    allocate_apart(options, stream);
    publish();
    initialize(check, options, stream);
    stream.synchronize();
}

void ParameterStore::declare(const Check& check, const Group& group, const LinearSpec& spec) {
    const std::size_t linear = linears_.size();
    const std::string name = spec.prefix + "weight";
    std::optional<StoredShards> stored;
    if (spec.is_lone_bias) {
        add(spec, "bias", *spec.bias, {linear, &LinearTensors::bias, nullptr, DType::f32});
    } else if (is_quantized(spec.format)) {
        check_cut(check, name, spec.format, spec.weight);
        check_format(check, name, spec.format, spec.weight.global_shape);
        stored.emplace(spec.format, spec.weight);
        add(spec, "weight", stored->values,
            {linear, &LinearTensors::weight, nullptr, stored_dtype(spec.format)});
    } else {
        add(spec, "weight", layout_ == WeightLayout::in_out ? spec.weight.transposed() : spec.weight,
            {linear, &LinearTensors::weight, &LinearTensors::weight_gradient});
    }
    if (spec.bias && !spec.is_lone_bias) {
        add(spec, "bias", *spec.bias, {linear, &LinearTensors::bias, &LinearTensors::bias_gradient});
    }
    if (stored) {
        declare_scales(group, spec, *stored);
    }
    linears_.push_back(
        {.replicas = spec.replicas, .format = spec.format, .sliced_features = spec.sliced_features});
    specs_.push_back(spec);
}

void ParameterStore::declare_scales(const Group& group, const LinearSpec& spec, const StoredShards& shards) {
    const auto add_scale = [&](const char* name, const Shard& shard, bool is_shared, Member member,
                               DType dtype) {
        add(spec, name, is_shared && spec.cut_axis >= 0 ? on_every_rank(shard, group) : shard,
            {linears_.size(), member, nullptr, dtype});
    };
    const bool spans_cut = (spec.cut_axis == 0 ? spec.format.block_out : spec.format.block_in) == 0;
    add_scale("weight_scale", shards.scale, spans_cut, &LinearTensors::weight_scale, spec.format.scale_dtype);
    if (shards.zero_point) {
        add_scale("weight_zero_point", *shards.zero_point, spans_cut, &LinearTensors::weight_zero_point,
                  DType::u8);
    }
    if (spec.format.input == InputScaling::fixed) {
        add_scale("input_scale", Shard::whole({1}), true, &LinearTensors::input_scale, DType::f32);
    }
}

void ParameterStore::declare_adapter(const Check& check, const Group& group, const LinearSpec& spec,
                                     const LoraOptions& adapter) {
    check.that(
        adapter.rank >= 0 && std::isfinite(adapter.scale),
        "the adapter of {}weight has rank {} and scale {}, but needs a rank from 0 up and a finite scale",
        spec.prefix, adapter.rank, adapter.scale);
    if (adapter.rank == 0) {
        return;
    }
    check_parameter_type(check, "an adapter's dtype", adapter.dtype, dtype_);
    // A factor is the weight with one axis narrowed. If that is the axis that ranks divide, all hold it
    // whole.
    const auto add_factor = [&](const char* name, int narrowed, Member value, Member gradient) {
        Shard shard = spec.weight;
        shard.global_shape[narrowed] = adapter.rank;
        shard.ranges[static_cast<std::size_t>(narrowed)] = {0, adapter.rank};
        add(spec, name, narrowed == spec.cut_axis ? on_every_rank(shard, group) : shard,
            {linears_.size() - 1, value, gradient});
    };
    add_factor("lora_a", 0, &LinearTensors::lora_a, &LinearTensors::lora_a_gradient);
    add_factor("lora_b", 1, &LinearTensors::lora_b, &LinearTensors::lora_b_gradient);
    linears_.back().lora_scale = adapter.scale;
}

void ParameterStore::add(const LinearSpec& spec, const char* name, Shard shard, const Place& place) {
    parameters_.push_back({.name = spec.prefix + name, .shard = stacked(spec.stack, std::move(shard))});
    places_.push_back(place);
}

void ParameterStore::allocate(std::size_t first, const LinearBlock& block, const ParameterOptions& options,
                              Stream& stream) {
    const bool is_vector = block.front().weight.ranges.size() == 1;
    const std::int64_t in = is_vector ? 1 : block.front().weight.ranges[1].size();
    std::vector<std::int64_t> weight_sizes;
    std::vector<std::int64_t> fp8_sizes;
    std::vector<std::int64_t> bias_sizes;
    for (const LinearSpec& spec : block) {
        const std::int64_t out = spec.weight.ranges[0].size();
        weight_sizes.push_back(is_quantized(spec.format) ? 0 : out);
        fp8_sizes.push_back(spec.format.type == WeightType::fp8 ? out : 0);
        bias_sizes.push_back(spec.bias ? out : 0);
    }

    const auto provide = [&](Member weight, Member bias, DType dtype) -> std::span<const Tensor> {
        WeightBlock weights(weight_sizes, in, dtype, layout_, stream);
        WeightBlock biases(bias_sizes, 1, dtype, WeightLayout::out_in, stream);
        for (std::size_t j = 0; j < block.size(); ++j) {
            linears_[first + j].*weight =
                is_vector ? weights.weights[j].reshaped({weight_sizes[j]}) : weights.weights[j];
            if (block[j].bias) {
                linears_[first + j].*bias = biases.weights[j].reshaped({bias_sizes[j]});
            }
        }
        storage_.push_back(std::move(weights.storage));
        storage_.push_back(std::move(biases.storage));
        return std::span(storage_).last(2);
    };

    const DType dtype = block.front().is_f32 ? DType::f32 : options.dtype.value_or(dtype_);
    provide(&LinearTensors::weight, &LinearTensors::bias, dtype);
    if (options.gradients) {
        for (const Tensor& gradients : provide(&LinearTensors::weight_gradient, &LinearTensors::bias_gradient,
                                               options.gradient_dtype.value_or(dtype))) {
            fill(gradients, 0, stream);
        }
    }

    WeightBlock fp8(fp8_sizes, in, DType::e4m3, WeightLayout::out_in, stream);
    for (std::size_t j = 0; j < block.size(); ++j) {
        if (block[j].format.type == WeightType::fp8) {
            linears_[first + j].weight = fp8.weights[j];
        }
    }
    storage_.push_back(std::move(fp8.storage));
}

void ParameterStore::allocate_stack(std::size_t linear, const ParameterOptions& options, Stream& stream) {
    const DType dtype = options.dtype.value_or(dtype_);
    for (std::size_t index = 0; index < places_.size(); ++index) {
        const Place& place = places_[index];
        if (place.linear != linear || place.stored_dtype) {
            continue;
        }
        const auto make = [&](DType type) {
            return oriented(place,
                            storage_.emplace_back(parameters_[index].shard.local_shape(), type, stream));
        };
        linears_[linear].*place.value = make(dtype);
        if (options.gradients) {
            linears_[linear].*place.gradient = make(options.gradient_dtype.value_or(dtype));
            fill(storage_.back(), 0, stream);
        }
    }
}

void ParameterStore::allocate_apart(const ParameterOptions& options, Stream& stream) {
    for (std::size_t index = 0; index < places_.size(); ++index) {
        const Place& place = places_[index];
        LinearTensors& linear = linears_[place.linear];
        const bool is_in_block = (linear.*place.value).dtype() == DType::e4m3;
        if (is_in_block || (!place.stored_dtype && !place.is_adapter())) {
            continue;
        }
        const Shape shape = parameters_[index].shard.local_shape();
        const DType dtype =
            place.stored_dtype ? *place.stored_dtype : adapter_of(options, place.linear).dtype;
        linear.*place.value = storage_.emplace_back(shape, dtype, stream);
        if (place.is_adapter() && adapter_of(options, place.linear).gradients) {
            linear.*place.gradient = storage_.emplace_back(shape, dtype, stream);
            fill(linear.*place.gradient, 0, stream);
        }
    }
}

void ParameterStore::initialize(const Check& check, const ParameterOptions& options, Stream& stream) {
    // Spreads the layers' seeds, so that adding a parameter's number to one does not reach another.
    constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
        const Place& place = places_[index];
        const LinearTensors& linear = linears_[place.linear];
        const LinearSpec& spec = specs_[place.linear];
        const std::uint64_t seed =
            options.seed * golden_ratio + 2 * place.linear + (place.value == &LinearTensors::bias ? 1 : 0);
        if (options.custom_initializer) {
            options.custom_initializer(parameters_[index], stream);
        } else if (place.value == &LinearTensors::lora_a) {
            fill_initial(linear.lora_a, parameters_[index].shard, std::nullopt, Initializer::uniform, ~seed,
                         stream);
        } else if (place.value == &LinearTensors::lora_b) {
            fill(linear.lora_b, 0, stream);
        } else if (options.initializer == Initializer::none) {
            continue;
        } else if (spec.is_lone_bias) {
            fill(linear.bias, 0, stream);
        } else if (!place.stored_dtype) {
            fill_initial(linear.*place.value, spec.weight, spec.stack, options.initializer, seed, stream);
        } else if (place.value == &LinearTensors::weight) {
            initialize_quantized(check, index, options.initializer, seed, stream);
        }
    }
}

void ParameterStore::initialize_quantized(const Check& check, std::size_t index, Initializer initializer,
                                          std::uint64_t seed, Stream& stream) const {
    const LinearTensors& linear = linears_[places_[index].linear];
    const LinearSpec& spec = specs_[places_[index].linear];
    const Shard stack = spec.stack.value_or(Shard::whole({1}));
    const Range held = stack.ranges.front();
    Stream host = Device::cpu().make_stream();
    for (std::int64_t one = held.begin; one < held.end; ++one) {
        const auto source = [&](const Shard& part, const TensorView& values) {
            fill_initial(values.reshaped({1, values.size(0), values.size(1)}), part,
                         Shard::along(stack.global_shape, 0, {one, one + 1}), initializer, seed, host);
            host.synchronize();
        };
        quantize_weight(check, parameters_[index].name, source,
                        spec.stack ? unstacked(linear, one - held.begin) : linear, spec.weight, stream);
    }
}

TensorView ParameterStore::oriented(const Place& place, const TensorView& view) const {
    return place.value == &LinearTensors::weight ? reoriented(view, layout_) : view;
}

void ParameterStore::publish() {
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
        const Place& place = places_[index];
        const LinearTensors& linear = linears_[place.linear];
        parameters_[index].value = oriented(place, linear.*place.value);
        if (place.gradient != nullptr) {
            parameters_[index].gradient = oriented(place, linear.*place.gradient);
        }
    }
}

void ParameterStore::bind(const Check& check, const Parameter& parameter, const TensorView& value,
                          const TensorView& gradient) {
    const Place& place = places_[static_cast<std::size_t>(&parameter - parameters_.data())];
    const auto check_view = [&](const std::string& name, const TensorView& view) {
        check.input(name, view);
        check.shape(name, view, parameter.shard.local_shape());
        place.stored_dtype ? check.dtype(name, view, *place.stored_dtype)
                           : check_parameter_type(check, name, view.dtype(), dtype_);
    };
    check_view(parameter.name, value);
    if (gradient) {
        check.that(place.gradient != nullptr, "{} {}: give it no gradient", parameter.name,
                   specs_[place.linear].is_lone_bias ? "is not trained by backward"
                                                     : "belongs to a quantised weight, which is frozen");
        const std::string gradient_name = "the gradient of " + parameter.name;
        check_view(gradient_name, gradient);
        check.output(gradient_name, gradient);
        check.apart(parameter.name, value, "its gradient", gradient);
    }

    LinearTensors& linear = linears_[place.linear];
    linear.*place.value = oriented(place, value);
    if (place.gradient != nullptr) {
        linear.*place.gradient = oriented(place, gradient);
    }
    publish();
}

}  // namespace weft::detail

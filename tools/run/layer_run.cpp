#include "run/layer_run.hpp"

namespace weft::tools {

LayerRun::LayerRun(const Run& run, const std::vector<std::string>& gradients)
    : run_(run),
      x_shape_(run.inputs.file().shape("x")),
      dtype_(run.inputs.working_type("x", run.request.dtype)),
      backward_(run.inputs.has_all_or_none(gradients)) {
    require(x_shape_.axes() >= 2 && in_features() > 0,
            "{}: tensor 'x' has shape {}, but [tokens..., features] with at least one feature is needed",
            run.request.in, to_string(x_shape_));
}

std::int64_t LayerRun::out_features(const std::string& weight) const {
    const Shape shape = run_.inputs.matrix_shape(weight);
    require(shape[1] == in_features(), "{}: tensor '{}' has shape {}, but 'x' is {}, so [out, {}] is needed",
            run_.request.in, weight, to_string(shape), to_string(x_shape_), in_features());
    return shape[0];
}

Checkpoint LayerRun::open_model(const std::vector<ParameterName>& names) const {
    for (const ParameterName& name : names) {
        require(!run_.inputs.has(name.prefix + name.tensor),
                "{}: tensor '{}' is in the file, but --model gives the weights: use one or the other",
                run_.request.in, name.prefix + name.tensor);
    }
    const std::string& folder = run_.request.model.value();
    Checkpoint checkpoint(folder);
    for (const std::filesystem::path& file : files_of_model(folder, checkpoint)) {
        run_.request.refuse_overwriting("--model", file);
    }
    return checkpoint;
}

void LayerRun::require_features(std::int64_t of_model) const {
    require(of_model == in_features(), "{}: tensor 'x' has {} features, but the model has {}",
            run_.request.in, in_features(), of_model);
}

ParameterOptions LayerRun::parameter_options(const std::vector<WeightFormat>& formats) const {
    return {.gradients = backward_ && formats.empty(),
            .initializer = Initializer::none,
            .formats = formats,
            .whole_slices = run_.request.invariant};
}

std::vector<Tensor> LayerRun::bind_gradients(Layer& layer, const std::vector<ParameterName>& names) const {
    std::vector<Tensor> gradients;
    for (const ParameterName& name : names) {
        const Parameter* parameter = layer.find_parameter(name.parameter);
        const bool is_quantized = layer.find_parameter(name.parameter + "_scale") != nullptr;
        if (backward_ && parameter != nullptr && !parameter->gradient && !is_quantized) {
            const TensorView value = parameter->value;
            layer.bind(name.parameter, value, gradients.emplace_back(make(parameter->shard)));
        }
    }
    return gradients;
}

ForwardOptions LayerRun::forward_options() const {
    return {.sequence_parallel = run_.request.sequence_parallel,
            .overlap = run_.request.overlap,
            .recompute = run_.request.recompute,
            .inference = !backward_,
            // One call cannot repay tuning, and without it the bits repeat.
            .policy = {.tune = false, .invariant = run_.request.invariant},
            .token_partition = Partition::balanced(x_shape_[0], run_.job.world().size()),
            .partial_sums = run_.request.partial_sums,
            .weight_only = run_.request.weight_only};
}

Shard LayerRun::own_tokens(std::int64_t features) const {
    const Shape whole = x_shape_.with(-1, features);
    if (!run_.request.sequence_parallel) {
        return Shard::whole(whole);
    }
    const Group& world = run_.job.world();
    return Shard::along(whole, 0, Partition::balanced(whole[0], world.size()).range(world.rank()));
}

Shard LayerRun::own_features(std::int64_t features, Range own) const {
    return Shard::along(x_shape_.with(-1, features), x_shape_.axes() - 1, own);
}

Tensor LayerRun::make(const Shard& shard) const {
    return {shard.local_shape(), dtype_, run_.stream};
}

Tensor LayerRun::read(const std::string& name, const Shard& shard) const {
    return run_.inputs.read(name, shard, dtype_, run_.stream);
}

void LayerRun::load(const Layer& layer, const std::vector<ParameterName>& names) const {
    for (const ParameterName& name : names) {
        if (const Parameter* parameter = layer.find_parameter(name.parameter)) {
            run_.inputs.load(name.prefix + name.tensor, *parameter, run_.stream);
        }
    }
}

void LayerRun::finish_reading(std::string_view expected) const {
    run_.inputs.refuse_strays({"x", "w", "b", "wg", "bg", "dy", "weight", "bias"}, expected);
    run_.job.rendezvous();
}

void LayerRun::gather(const std::string& name, const TensorView& part, const Shard& shard) const {
    run_.outputs.gather(name, part, shard, run_.job.world(), run_.stream);
}

void LayerRun::gather_gradients(const Layer& layer, const std::vector<ParameterName>& names) const {
    for (const ParameterName& name : names) {
        if (const Parameter* parameter = layer.find_parameter(name.parameter);
            parameter != nullptr && parameter->gradient) {
            gather(name.prefix + "d" + name.tensor, parameter->gradient, parameter->shard);
        }
    }
}

}  // namespace weft::tools

#include <utility>

#include <weft/fill.hpp>
#include <weft/linear.hpp>

#include "run/layer_run.hpp"

namespace weft::tools {
namespace {

// "dy0", "dy1" and so on, one for each of "w0", "w1" and so on. "w0" is always asked for.
std::vector<std::string> column_gradients(const Inputs& inputs) {
    std::vector<std::string> names{"dy0"};
    while (inputs.has(fmt::format("w{}", names.size()))) {
        names.push_back(fmt::format("dy{}", names.size()));
    }
    return names;
}

std::vector<TensorView> views_of(const std::vector<Tensor>& tensors) {
    return {tensors.begin(), tensors.end()};
}

}  // namespace

void run_column(const Run& run) {
    const std::vector<std::string> dy_names = column_gradients(run.inputs);
    const std::size_t weights = dy_names.size();
    const LayerRun step(run, dy_names);

    ColumnLinearOptions options{.in_features = step.in_features(),
                                .dtype = step.dtype(),
                                .multiple_of = run.request.multiple_of,
                                .parameters = step.parameter_options()};
    std::vector<ParameterName> names;
    std::vector<std::string> absent_biases;
    for (std::size_t j = 0; j < weights; ++j) {
        names.push_back({fmt::format("{}.weight", j), fmt::format("w{}", j)});
        options.out_features.push_back(step.out_features(names.back().tensor));
        const ParameterName bias{fmt::format("{}.bias", j), fmt::format("b{}", j)};
        if (run.inputs.has(bias.tensor)) {
            names.push_back(bias);
        } else {
            absent_biases.push_back(bias.parameter);
        }
    }
    options.bias = absent_biases.size() < weights;
    ColumnParallelLinear layer(run.job.world(), options);
    step.load(layer, names);
    for (const std::string& name : absent_biases) {  // The layer has a bias for every weight or for none.
        if (const Parameter* bias = layer.find_parameter(name)) {
            fill(bias->value, 0, run.stream);
        }
    }

    const Shard x_shard = step.own_tokens(step.in_features());
    const Tensor x = step.read("x", x_shard);
    std::vector<Shard> y_shards;
    std::vector<Tensor> ys;
    std::vector<Tensor> dys;
    for (std::size_t j = 0; j < weights; ++j) {
        y_shards.push_back(step.own_features(options.out_features[j], layer.features(j)));
        ys.push_back(step.make(y_shards[j]));
        dys.push_back(step.backward() ? step.read(dy_names[j], y_shards[j]) : Tensor());
    }
    step.finish_reading("column reads x and w0, w1 ... with no gap, and for each of those bN and dyN");

    Saved saved = layer.forward(x, views_of(ys), run.stream, step.forward_options());
    for (std::size_t j = 0; j < weights; ++j) {
        step.gather(fmt::format("y{}", j), ys[j], y_shards[j]);
    }
    if (step.backward()) {
        const Tensor dx = step.make(x_shard);
        layer.backward(std::move(saved), views_of(dys), dx, run.stream);
        step.gather("dx", dx, x_shard);
        step.gather_gradients(layer, names);
    }
}

void run_row(const Run& run) {
    const LayerRun step(run, {"dy"});
    RowParallelLinear layer(run.job.world(), {.in_features = step.in_features(),
                                              .out_features = step.out_features("w"),
                                              .dtype = step.dtype(),
                                              .bias = run.inputs.has("b"),
                                              .multiple_of = run.request.multiple_of,
                                              .parameters = step.parameter_options()});
    const std::vector<ParameterName> names{{"weight", "w"}, {"bias", "b"}};
    step.load(layer, names);
    step.execute(layer, step.own_features(step.in_features(), layer.features()),
                 step.own_tokens(layer.options().out_features), names, "row reads x, w, b and dy");
}

}  // namespace weft::tools

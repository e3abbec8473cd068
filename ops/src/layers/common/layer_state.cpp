#include "layers/common/layer_state.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "backend.hpp"
#include "layers/common/weight_formats.hpp"

namespace weft::detail {
namespace {

ParameterOptions checked_for(const LayerKind& kind, const ParameterOptions& options, const Check& check) {
    check.that(kind.takes_adapters || options.adapters.empty(),
               "parameters.adapters is set, but this layer takes none");
    return options;
}

}  // namespace

std::uint64_t new_identity() {
    static std::atomic<std::uint64_t> last = 0;
    return ++last;
}

LayerState::LayerState(const Check& check, const LayerKind& kind, Group group, DType dtype,
                       const std::vector<LinearBlock>& blocks, const ParameterOptions& options,
                       std::function<void(Comparison&)> describe_options)
    : kind_(kind),
      group_(std::move(group)),
      dtype_(dtype),
      options_(checked_for(kind, options, check)),
      describe_options_(std::move(describe_options)),
      identity_(new_identity()),
      store_(check, group_, dtype, blocks, options_) {}

LayerState::~LayerState() {
    if (!options_.allocate) {
        return;
    }
    for (const auto& remembered : streams_) {
        try {
            // A stream that is gone has finished its work.
            if (const auto stream = remembered.lock(); stream && !stream->is_capturing()) {
                stream->wait_until_idle();
            }
        } catch (const Error&) {
            return;  // The device has failed, and runs no more work.
        }
    }
}

const Parameter* LayerState::find(std::string_view name) const {
    const auto found = std::find_if(parameters().begin(), parameters().end(),
                                    [&](const Parameter& parameter) { return parameter.name == name; });
    return found == parameters().end() ? nullptr : &*found;
}

const Parameter& LayerState::get(std::string_view name) const {
    if (const Parameter* parameter = find(name)) {
        return *parameter;
    }
    std::string names;
    for (const Parameter& parameter : parameters()) {
        names += (names.empty() ? "" : ", ") + parameter.name;
    }
    Check("Layer", group_.device()).fail("there is no parameter \"{}\", only {}", name, names);
}

void LayerState::bind(std::string_view name, const TensorView& value, const TensorView& gradient) {
    store_.bind(Check("Layer::bind", group_.device()), get(name), value, gradient);
}

void LayerState::describe(Comparison& comparison) const {
    constexpr std::array initializers{"xavier", "uniform", "none"};
    describe_options_(comparison);
    comparison.option("dtype", dtype_);
    const DType dtype = options_.dtype.value_or(dtype_);
    comparison.option("parameters.layout", options_.layout == WeightLayout::out_in ? "out_in" : "in_out");
    comparison.option("parameters.dtype", dtype);
    comparison.option("parameters.gradient_dtype", options_.gradient_dtype.value_or(dtype));
    comparison.option("parameters.gradients", options_.gradients);
    comparison.option("parameters.allocate", options_.allocate);
    comparison.option("parameters.initializer",
                      initializers.at(static_cast<std::size_t>(options_.initializer)));
    comparison.presence("parameters.custom_initializer", options_.custom_initializer != nullptr);
    comparison.option("parameters.seed", options_.seed);
    comparison.option("parameters.whole_slices", options_.whole_slices);
    std::string formats;
    for (const WeightFormat& format : options_.formats) {
        formats += (formats.empty() ? "" : "; ") + detail::describe(format);
    }
    comparison.add("parameters.formats (" + formats + ")");
}

void LayerState::begin_forward(const TensorView& x, Stream& stream, std::string_view name) {
    validate_call(
        kind_.forward, group_, stream, [&](Comparison& comparison) { describe(comparison); },
        [&] { join_forward(x, stream, name); });
}

void LayerState::begin_local_forward(const TensorView& x, Stream& stream, std::string_view name) {
    join_forward(x, stream, name);
    compare_later(kind_.forward, group_, stream, [&](Comparison& comparison) { describe(comparison); });
}

void LayerState::join_forward(const TensorView& x, Stream& stream, std::string_view name) {
    const Check check(kind_.forward, group_.device());
    for (const Parameter& parameter : parameters()) {
        check.that(static_cast<bool>(parameter.value), "{} is neither allocated nor bound", parameter.name);
    }
    check.input(name, x);
    check.dtype(name, x, dtype_);
    remember(stream);
}

Saved LayerState::adopt(Saved saved) const {
    if (saved) {
        saved.state()->layer = identity_;
    }
    return saved;
}

void LayerState::check_own(const Saved& saved, const Stream& stream) const {
    Check(kind_.backward, group_.device())
        .that(state_of(saved, kind_, stream).layer == identity_, "the saved state comes from another layer");
}

void LayerState::begin_backward(const Saved& saved, Stream& stream) {
    validate_call(
        kind_.backward, group_, stream, [&](Comparison& comparison) { describe(comparison); },
        [&] { check_own(saved, stream); });
    remember(stream);
}

void LayerState::begin_local_backward(const Saved& saved, Stream& stream) {
    check_own(saved, stream);
    remember(stream);
}

void LayerState::remember(Stream& stream) {
    StreamBackend& backend = stream.backend();
    if (std::none_of(streams_.begin(), streams_.end(),
                     [&](const auto& known) { return known.lock().get() == &backend; })) {
        std::erase_if(streams_, [](const auto& known) { return known.expired(); });
        streams_.push_back(backend.weak_from_this());
    }
}

}  // namespace weft::detail

#include "layers/experts/expert_bank.hpp"

#include <weft/trace_scope.hpp>

#include "gemm/invariant/sliced_plan.hpp"

namespace weft::detail {
namespace {

StackedWeight stacked_weight(const LinearTensors& linear) {
    return {linear.weight, linear.format, linear.weight_scale, linear.weight_zero_point};
}

}  // namespace

void KeptExperts::set_stream(Stream& stream) {
    routes.set_stream(stream);
    for (Tensor& tensor : pre_activations) {
        if (tensor) {
            tensor.set_stream(stream);
        }
    }
}

ExpertBank::ExpertBank(const Tokens& tokens, const MoeTensors& tensors, const Routes& routes, bool is_shared,
                       DType dtype, Stream& stream)
    : experts_(is_shared ? tensors.shared : tensors.experts),
      routes_(routes),
      kernels_(stream.device()),
      is_shared_(is_shared),
      activation_(tensors.activation, tensors.clamp),
      all_tokens_{0, tokens.total()},
      h_({is_shared ? tokens.total() : routes.most_rows(), experts_.up.weight.size(-2)}, dtype, stream),
      pre_(tensors.activation, {}) {
    if (tokens.group().rank() == 0 || (!is_shared && tensors.split == ExpertSplit::experts)) {
        down_bias_ = experts_.down.bias;
    }
}

Tensor ExpertBank::allocate_pre_activations(Stream& stream) const {
    return {pre_activation_shape(activation_.kind, h_.size(0), h_.size(1)), h_.dtype(), stream};
}

void ExpertBank::allocate_results(DType dtype, Stream& stream) {
    results_ = Tensor({h_.size(0), routes_.sizes().features}, dtype, stream);
}

void ExpertBank::allocate_parts(Stream& stream) {
    parts_ = Tensor({h_.size(0), ceil_div(h_.size(1), columns_per_part)}, DType::f32, stream);
}

Groups ExpertBank::groups_of(Range tokens, Stream& stream) const {
    return is_shared_ ? Groups::single(tokens) : routes_.groups_of(tokens, stream);
}

bool ExpertBank::sorts_rows() const {
    constexpr std::int64_t least_mean_rows = 192;
    return !is_shared_ &&
           all_tokens_.size() * routes_.rule().top_k >= least_mean_rows * routes_.rule().experts;
}

TensorView ExpertBank::sorted_rows() const {
    return {results_.data(), h_.dtype(), results_.shape(), results_.strides(), results_.location()};
}

void ExpertBank::sort_rows(const TensorView& matrix, Range tokens, Stream& stream) const {
    if (sorts_rows()) {
        RoutingKernels::of(stream.device())
            .run(SpreadRows{.tokens = tokens,
                            .width = matrix.size(1),
                            .top_k = routes_.rule().top_k,
                            .rows = Slots(routes_.slot_rows()),
                            .matrix = MatrixRef(matrix),
                            .sorted = MatrixRef(sorted_rows())},
                 stream);
    }
}

GroupedOperand ExpertBank::by_row(const TensorView& matrix) const {
    if (sorts_rows()) {
        return GroupedOperand::gathered(sorted_rows());
    }
    return GroupedOperand::gathered(matrix, is_shared_ ? TensorView() : routes_.row_tokens());
}

void ExpertBank::expand(const TensorView& x, Range tokens, Stream& stream) const {
    const TraceScope scope("grouped gemm", stream);
    sort_rows(x, tokens, stream);
    kernels_.run(GroupedProduct::by_rows(groups_of(tokens, stream), h_.dtype(), by_row(x), Direction::forward,
                                         stacked_weight(experts_.up), stacked_weight(experts_.gate),
                                         {.kind = GroupedEpilogue::Kind::activation,
                                          .activation = activation_,
                                          .d = StackedMatrix(h_),
                                          .bias = MatrixRef(experts_.up.bias),
                                          .gate_bias = MatrixRef(experts_.gate.bias),
                                          .z = MatrixRef(pre_.z),
                                          .g = MatrixRef(pre_.g),
                                          .is_invariant = is_invariant_}),
                 stream);
}

void ExpertBank::contract(Range tokens, Stream& stream, std::int64_t slices, std::int64_t slice) const {
    const TraceScope scope("grouped gemm", stream);
    const Range k = split_in_units(h_.size(1), slices, slice, slice_unit);
    const LinearTensors& down = experts_.down;
    const StoredColumns stored(down.format, k);
    const StackedWeight weight{stored.of_values(down.weight), down.format,
                               stored.of_scales(down.weight_scale), stored.of_scales(down.weight_zero_point)};
    const TensorView bias = slice == 0 ? down_bias_ : TensorView();
    kernels_.run(GroupedProduct::by_rows(
                     groups_of(tokens, stream), h_.dtype(), GroupedOperand::gathered(h_.columns(k)),
                     Direction::forward, weight, {},
                     {.d = StackedMatrix(results_), .bias = MatrixRef(bias), .is_invariant = is_invariant_}),
                 stream);
}

void ExpertBank::hidden_gradient(const TensorView& dy, Range tokens, Stream& stream) const {
    const TraceScope scope("grouped gemm", stream);
    sort_rows(dy, tokens, stream);
    kernels_.run(GroupedProduct::by_rows(
                     groups_of(tokens, stream), h_.dtype(), by_row(dy), Direction::backward,
                     stacked_weight(experts_.down), {},
                     {.kind = GroupedEpilogue::Kind::gradient,
                      .activation = activation_,
                      .d = StackedMatrix(pre_.z),
                      .z = MatrixRef(pre_.z),
                      .g = MatrixRef(pre_.g),
                      .row_weights = MatrixRef(row_weights()),
                      .gate_gradient = MatrixRef(pre_.g),
                      .weighted_output = experts_.down.weight_gradient ? MatrixRef(h_) : MatrixRef(),
                      .weight_gradient_parts = MatrixRef(parts_)}),
                 stream);
}

void ExpertBank::weight_gradients(const TensorView& dy, const TensorView& gradients, Stream& stream) const {
    const WeightGradients slots{.tokens = all_tokens_.size(),
                                .top_k = gradients.size(1),
                                .rows = is_shared_ ? Slots() : Slots(routes_.slot_rows()),
                                .parts = MatrixRef(parts_),
                                .part_count = parts_.size(1),
                                .gradients = MatrixRef(gradients)};
    const RoutingKernels& kernels = RoutingKernels::of(stream.device());
    kernels.run(slots, stream);
    kernels.run(AddBiasTerms{.slots = slots,
                             .ids = Slots(routes_.ids()),
                             .first_expert = routes_.sizes().experts.begin,
                             .dy = MatrixRef(dy),
                             .bias = MatrixRef(down_bias_),
                             .width = dy.size(1)},
                stream);
}

void ExpertBank::down_gradients(const TensorView& dy, bool accumulate, Stream& stream) const {
    const TraceScope scope("grouped gemm", stream);
    const Groups groups = groups_of(all_tokens_, stream);
    if (const TensorView& gradient = experts_.down.weight_gradient) {
        kernels_.run(GroupedProduct::along_k(groups, h_.dtype(), by_row(dy), GroupedOperand::gathered(h_),
                                             gradient, accumulate),
                     stream);
    }
    kernels_.run(GroupSums::of(groups, by_row(dy), experts_.down.bias_gradient, accumulate, row_weights()),
                 stream);
}

void ExpertBank::input_gradient(Range tokens, Stream& stream) const {
    const TraceScope scope("grouped gemm", stream);
    GroupedProduct product = GroupedProduct::by_rows(
        groups_of(tokens, stream), h_.dtype(), GroupedOperand::gathered(pre_.z), Direction::backward,
        stacked_weight(experts_.up), stacked_weight(experts_.gate), {.d = StackedMatrix(results_)});
    if (pre_.g) {
        product.add_term(GroupedOperand::gathered(pre_.g));
    }
    kernels_.run(product, stream);
}

void ExpertBank::expansion_gradients(const TensorView& x, bool accumulate, Stream& stream) const {
    const TraceScope scope("grouped gemm", stream);
    const Groups groups = groups_of(all_tokens_, stream);
    if (experts_.up.weight_gradient || experts_.gate.weight_gradient) {
        sort_rows(x, all_tokens_, stream);
    }
    const auto run = [&](const LinearTensors& linear, const TensorView& output_gradient) {
        const GroupedOperand rows = GroupedOperand::gathered(output_gradient);
        if (linear.weight_gradient) {
            kernels_.run(GroupedProduct::along_k(groups, h_.dtype(), rows, by_row(x), linear.weight_gradient,
                                                 accumulate),
                         stream);
        }
        kernels_.run(GroupSums::of(groups, rows, linear.bias_gradient, accumulate), stream);
    };
    run(experts_.up, pre_.z);
    if (pre_.g) {
        run(experts_.gate, pre_.g);
    }
}

ExpertBanks::ExpertBanks(const Tokens& tokens, const MoeTensors& tensors, const Routes& routes, DType dtype,
                         Stream& stream)
    : routed(tokens, tensors, routes, false, dtype, stream), routes_(routes) {
    if (routes.sizes().shared_hidden) {
        shared.emplace(tokens, tensors, routes, true, dtype, stream);
    }
}

BankTensors ExpertBanks::allocate_pre_activations(Stream& stream) const {
    return {routed.allocate_pre_activations(stream),
            shared ? shared->allocate_pre_activations(stream) : Tensor()};
}

void ExpertBanks::keep_pre_activations(const BankTensors& places) {
    auto place = places.begin();
    for_each([&](ExpertBank& bank) { bank.keep_pre_activations(*place++); });
}

CombineRows ExpertBanks::sum_into(const Reduction& reduction) const {
    return {.width = routes_.sizes().features,
            .top_k = routes_.rule().top_k,
            .rows = Slots(routes_.slot_rows()),
            .routed = MatrixRef(routed.results()),
            .shared = shared ? MatrixRef(shared->results()) : MatrixRef(),
            .residual = MatrixRef(reduction.epilogue.residual),
            .sums = MatrixRef(reduction.pipeline->buffer())};
}

}  // namespace weft::detail

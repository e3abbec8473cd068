#include "layers/experts/router_backward.hpp"

#include <weft/copy.hpp>
#include <weft/fill.hpp>
#include <weft/trace_scope.hpp>

#include "pipeline/pipelines.hpp"
#include "pipeline/small_vector.hpp"

namespace weft::detail {

RouterBackward::RouterBackward(const BackwardCall& call, const MoeTensors& tensors, const Routes& routes,
                               const RoutingGradients& wanted, bool wants_dx, bool accumulate, Stream& stream)
    : tokens_(call.tokens), tensors_(tensors), routes_(routes), wanted_(wanted), accumulate_(accumulate) {
    const Group& group = tokens_.group();
    const TensorView x = block_of(call.x.as_matrix());
    SmallVector<LinearTensors, 2> routers;
    SmallVector<TensorView, 2> dys;
    const auto include = [&](LinearTensors router, bool took_part, Tensor& gradients) {
        if (took_part && (wants_dx || any_gradient({&router, 1}))) {
            gradients = Tensor({x.size(0), router.weight.size(0)}, x.dtype(), stream);
            if (group.size() > 1) {
                router.replicas = Partition::balanced(group.size(), 1);
            }
            routers.push_back(router);
            dys.push_back(gradients);
        }
    };
    include(tensors.router, routes.is_learned(), logit_gradients_);
    include(tensors.shared_router, routes.sizes().has_shared_router, shared_logit_gradients_);

    const bool reaches_logits = logit_gradients_ || shared_logit_gradients_;
    if (reaches_logits || wanted.weights) {
        weight_gradients_ = Tensor(routes.weights().shape(), DType::f32, stream);
    }
    if (reaches_logits && wants_dx) {
        input_gradient_ = Tensor(x.shape(), partial_sum_type(call.partial_sums, x.dtype()), stream);
        weights_ = WorkingWeights(routers, x.dtype(), stream);
        to_input_.emplace(GemmProblem{.a = Grid<Operand>::along(1, dys),
                                      .b = Grid<Operand>::along(0, weights_.operands()),
                                      .d = Output{input_gradient_, LinearEpilogue{}},
                                      .policy = call.policy},
                          stream);
    }
    parameter_gradients_.emplace(group, routers, dys, x, stream,
                                 GradientOptions{.accumulate = accumulate, .policy = call.policy});
}

TensorView RouterBackward::block_of(const TensorView& own) const {
    return tokens_.spread() == Spread::scattered ? own : own.rows(tokens_.block());
}

void RouterBackward::start_sum(Stream& stream) {
    if (weight_gradients_ && tokens_.group().size() > 1) {
        sum_ = tokens_.group().all_reduce_async(weight_gradients_, weight_gradients_, stream);
    }
}

void RouterBackward::run(Stream& stream) {
    if (!weight_gradients_) {
        return;
    }
    const TraceScope scope("router", stream);
    sum_.wait(stream);
    if (wanted_.weights) {
        copy(weight_gradients_.rows(routes_.own_tokens()).columns({0, routes_.rule().top_k}),
             wanted_.weights.as_matrix(), stream);
    }
    const Range block = tokens_.block();
    RoutingKernels::of(stream.device())
        .run(LogitGradients{.rule = routes_.rule(),
                            .tokens = block.size(),
                            .logits = MatrixRef(block_of(routes_.logits())),
                            .ids = Slots(routes_.ids().rows(block)),
                            .weights = MatrixRef(routes_.weights().rows(block)),
                            .weight_gradients = MatrixRef(weight_gradients_.rows(block)),
                            .loads = elements_of<std::int32_t>(routes_.loads()),
                            .coefficient = elements_of<float>(wanted_.auxiliary_loss),
                            .loss_factor = routes_.loss_factor(),
                            .gradients = MatrixRef(logit_gradients_),
                            .shared_gradients = MatrixRef(shared_logit_gradients_)},
             stream);
    if (to_input_) {
        weights_.cast(stream);
        to_input_->run(stream);
    }
}

void RouterBackward::parameter_gradients(Stream& stream) {
    parameter_gradients_->run(stream);
    for (const TensorView* unused : {&tensors_.router.weight_gradient, &tensors_.router.bias_gradient}) {
        if (*unused && !routes_.is_learned() && !accumulate_) {
            fill(*unused, 0, stream);
        }
    }
}

}  // namespace weft::detail

#include <weft/trace_scope.hpp>

#include "layers/experts/expert_bank.hpp"
#include "layers/experts/router_backward.hpp"
#include "layers/experts/token_steps.hpp"

namespace weft {
namespace detail {
namespace {

bool has_same_formulas(const KeptExperts& kept, const MoeTensors& tensors) {
    const auto numbers = [](const std::optional<SwigluClamp>& clamp) {
        return clamp ? std::array{clamp->limit, clamp->alpha, clamp->up_offset} : std::array<float, 3>{};
    };
    return kept.routes.rule() == tensors.routing && kept.activation == tensors.activation &&
           numbers(kept.clamp) == numbers(tensors.clamp);
}

void check_moe_backward(BackwardCall& call, const MoeTensors& tensors, const TensorView& dy,
                        const TensorView& dx, const BackwardOptions& options,
                        const RoutingGradients& routing) {
    const Check& check = call.check;
    const auto& kept = kept_in<KeptExperts>(call.state);
    const Routes& routes = kept.routes;
    const MoeSizes sizes = check_moe(call.operands, Pass::backward, call.tokens.group(), tensors);
    if (!has_same_formulas(kept, tensors)) {
        check.fail("the tensors are for {}, but forward's were for {}",
                   describe_formulas(tensors.routing, tensors.activation, tensors.clamp),
                   describe_formulas(routes.rule(), kept.activation, kept.clamp));
    }
    check.that(sizes == routes.sizes() && tensors.split == kept.split,
               "the weights' shapes, their split or the shared experts are not those of forward");
    check.that(!routes.is_learned() || tensors.router.weight, "router.weight is absent, but forward used it");
    call.operands.input("dy", dy, call.x.shape(), dx);
    call.check_input_gradient(dx, options);
    check_slot_output(call.operands, "routing.weights", routing.weights,
                      call.tokens.own_shape(tensors.routing.top_k));
    if (routing.auxiliary_loss) {
        check.that(routes.is_learned(),
                   "routing.auxiliary_loss is given, but forward's weights replaced the router");
        check.scalar("routing.auxiliary_loss", routing.auxiliary_loss);
        call.operands.of_any_type("routing.auxiliary_loss", routing.auxiliary_loss,
                                  routing.auxiliary_loss.shape(), false);
    }
}

/// A validated backward, with its memory allocated and its pipelines made.
class MoeBackward {
public:
    MoeBackward(const BackwardCall& call, const MoeTensors& tensors, const TensorView& dy,
                const TensorView& dx, Stream& stream, const BackwardOptions& options,
                const RoutingGradients& routing)
        : tokens_(call.tokens),
          kept_(kept_in<KeptExperts>(call.state)),
          replays_(!kept_.pre_activations[0]),
          accumulate_(options.accumulate),
          needs_(kept_.routes.token_needs(kept_.split)),
          steps_(tokens_, tensors.routing, needs_, call.overlap),
          learns_expansions_(tensors.experts.up.weight_gradient || tensors.experts.gate.weight_gradient ||
                             tensors.shared.up.weight_gradient || tensors.shared.gate.weight_gradient),
          banks_(tokens_, tensors, kept_.routes, dy.dtype(), stream),
          router_(call, tensors, kept_.routes, routing, static_cast<bool>(dx), accumulate_, stream) {
        if (replays_) {
            rebuilt_ = banks_.allocate_pre_activations(stream);
        }
        banks_.keep_pre_activations(replays_ ? rebuilt_ : kept_.pre_activations);
        const ReduceJob job{.y = dx.as_matrix(),
                            .addends = {.residual = options.residual_gradient.as_matrix()},
                            .partial_sums = call.partial_sums};
        banks_.for_each([&](ExpertBank& bank) {
            if (router_.weight_gradients()) {
                bank.allocate_parts(stream);
            }
            if (dx || bank.sorts_rows()) {
                bank.allocate_results(dx ? job.partial_type() : dy.dtype(), stream);
            }
        });
        if (replays_ || learns_expansions_) {
            x_ = gather_pipeline(tokens_, call.x.as_matrix(), x_steps().request(), stream);
        }
        dy_ = gather_pipeline(tokens_, dy.as_matrix(), dy_steps().request(), stream);
        if (dx) {
            dx_ = reduce_pipeline(tokens_, job, dx_steps().request(), stream);
        }
    }

    /// All of dy has been read before any of dx is written, since they may be one tensor.
    void run(Stream& stream) {
        run_hidden_gradients(stream);
        run_down_gradients(stream);
        router_.run(stream);
        if (dx_.pipeline) {
            run_input_gradient(stream);
        }
        if (x_) {
            x_->finish(stream);
        }
        banks_.for_each([&](const ExpertBank& bank) {
            bank.expansion_gradients(x_ ? x_->buffer() : TensorView(), accumulate_, stream);
        });
        if (dx_.pipeline) {
            dx_.pipeline->finish(stream);
        }
        router_.parameter_gradients(stream);
    }

private:
    // The gather that is needed first goes first, and the other hides behind the GEMMs before its use. The
    // reduction hides behind the weights' gradients.
    TokenSteps x_steps() const { return steps_.hidden_if(!replays_); }
    TokenSteps dy_steps() const { return steps_.hidden_if(replays_); }
    TokenSteps dx_steps() const { return steps_.hidden_if(learns_expansions_); }

    void run_hidden_gradients(Stream& stream) {
        if (replays_) {
            x_->start(stream);
        }
        dy_->start(stream);
        if (replays_) {
            x_steps().consume(*x_, stream, [&](Range arrived) {
                banks_.for_each([&](const ExpertBank& bank) { bank.expand(x_->buffer(), arrived, stream); });
            });
        }
        dy_steps().consume(*dy_, stream, [&](Range arrived) {
            banks_.for_each(
                [&](const ExpertBank& bank) { bank.hidden_gradient(dy_->buffer(), arrived, stream); });
        });
    }

    /// The sum of the routing weights' gradients hides behind them, and after it the gather of x.
    void run_down_gradients(Stream& stream) {
        if (const TensorView& gradients = router_.weight_gradients()) {
            const std::int64_t top_k = kept_.routes.rule().top_k;
            banks_.routed.weight_gradients(dy_->buffer(), gradients.columns({0, top_k}), stream);
            if (kept_.routes.sizes().has_shared_router) {
                banks_.shared->weight_gradients(dy_->buffer(), gradients.columns({top_k, top_k + 1}), stream);
            }
            router_.start_sum(stream);
        }
        if (x_) {
            x_->start(stream);
        }
        banks_.for_each(
            [&](const ExpertBank& bank) { bank.down_gradients(dy_->buffer(), accumulate_, stream); });
    }

    void run_input_gradient(Stream& stream) {
        CombineRows combine = banks_.sum_into(dx_);
        combine.block = tokens_.block();
        combine.of_block = MatrixRef(router_.input_gradient());
        dx_steps().produce(*dx_.pipeline, stream, [&](Range wanted) {
            banks_.for_each([&](const ExpertBank& bank) { bank.input_gradient(wanted, stream); });
            combine.tokens = wanted;
            RoutingKernels::of(stream.device()).run(combine, stream);
        });
    }

    const Tokens& tokens_;
    const KeptExperts& kept_;
    bool replays_;  // Whether forward's first GEMM runs again.
    bool accumulate_;
    std::optional<TokenNeeds> needs_;
    TokenSteps steps_;
    bool learns_expansions_;
    BankTensors rebuilt_;
    ExpertBanks banks_;
    RouterBackward router_;
    std::unique_ptr<Pipeline> x_;
    std::unique_ptr<Pipeline> dy_;
    Reduction dx_;
};

}  // namespace
}  // namespace detail

void moe_backward(Saved&& saved, const MoeTensors& tensors, const TensorView& dy, const TensorView& dx,
                  Stream& stream, const BackwardOptions& options, const RoutingGradients& routing) {
    using namespace detail;
    const TraceScope scope(moe_kind.backward, stream);
    BackwardCall call(moe_kind, saved, stream, options);
    const auto describe = [&](Comparison& comparison) {
        describe_layer_backward(comparison, call, options, dx);
        describe_moe(comparison, Pass::backward, tensors);
        const auto& kept = kept_in<KeptExperts>(call.state);
        comparison.presence("saved pre-activations", static_cast<bool>(kept.pre_activations[0]));
        comparison.presence("saved logits", kept.routes.is_learned());
        comparison.presence("routing.weights", static_cast<bool>(routing.weights));
        comparison.same_values("routing.auxiliary_loss", routing.auxiliary_loss);
        describe_tokens(comparison, "residual_gradient", options.residual_gradient, call.tokens.spread());
        describe_tokens(comparison, "dy", dy, call.tokens.spread());
    };
    validate_call(moe_kind.backward, call.tokens.group(), stream, describe,
                  [&] { check_moe_backward(call, tensors, dy, dx, options, routing); });
    MoeBackward backward(call, tensors, dy, dx, stream, options, routing);
    const Saved consumed = consume(saved, stream);
    backward.run(stream);
}

}  // namespace weft

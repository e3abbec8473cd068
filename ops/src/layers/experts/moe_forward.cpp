#include <optional>
#include <utility>

#include <weft/trace_scope.hpp>

#include "layers/experts/expert_bank.hpp"
#include "layers/experts/sliced_output.hpp"
#include "layers/experts/token_steps.hpp"
#include "layers/norm/calls.hpp"

namespace weft {

Saved moe_forward(const Group& group, const TensorView& x, const MoeTensors& tensors, const TensorView& y,
                  Stream& stream, const ForwardOptions& options, const Routing& routing) {
    using namespace detail;
    const TraceScope scope(moe_kind.forward, stream);
    const auto describe = [&](Comparison& comparison) {
        describe_forward(comparison, options);
        describe_moe(comparison, Pass::forward, tensors);
        comparison.own_tokens(x, split_of(options));
        describe_input(comparison, x, options);
        describe_routing(comparison, routing, spread_of(options));
    };
    MoeSizes sizes;
    const Tokens tokens = validate_call(moe_kind.forward, group, stream, describe, [&] {
        const Check check = check_forward(moe_kind, group, stream, options);
        check.that(!options.skip_bias_add,
                   "skip_bias_add is set, but the experts' biases are weighted by token");
        Tokens found = Tokens::of_own(check, group, split_of(options), "x", x);
        Operands operands(check, "x", x, &found);
        sizes = check_moe(operands, Pass::forward, group, tensors);
        if (options.policy.invariant) {
            check_sliced_experts(check, group, tensors);
        }
        const Shape shape = found.own_shape(sizes.features);
        check_replaceable_input(operands, x, shape, y, options);
        check_output(operands, y, shape, options);
        check_fused_norm(operands, group, y, options, stream);
        check_routing(operands, found, tensors, routing);
        return found;
    });

    KeptExperts kept{.routes = {tokens, tensors.routing, sizes, routing, stream},
                     .split = tensors.split,
                     .activation = tensors.activation,
                     .clamp = tensors.clamp};
    ExpertBanks banks(tokens, tensors, kept.routes, x.dtype(), stream);
    if (!options.inference && options.recompute < 2) {
        kept.pre_activations = banks.allocate_pre_activations(stream);
        banks.keep_pre_activations(kept.pre_activations);
    }
    const ReduceJob job{.y = y.as_matrix(),
                        .addends = {.residual = options.residual.as_matrix()},
                        .norm = fused_norm(options),
                        .partial_sums = options.partial_sums};
    banks.for_each([&](ExpertBank& bank) { bank.allocate_results(job.partial_type(), stream); });
    std::optional<TokenNeeds> needs =
        options.policy.invariant ? std::nullopt : kept.routes.token_needs(tensors.split);
    const TokenSteps steps(tokens, tensors.routing, needs, options.overlap);
    const auto gather = gather_pipeline(tokens, x.as_matrix(), steps.request(), stream);
    std::optional<SlicedOutput> sliced;
    Reduction reduction;
    if (options.policy.invariant) {
        banks.for_each([](ExpertBank& bank) { bank.make_invariant(); });
        sliced.emplace(tokens, job, steps.request(), tensors.split, stream);
    } else {
        reduction = reduce_pipeline(tokens, job, steps.request(), stream);
    }

    // The routes travel first, so that their sort hides behind the gather of x.
    Pending routes = kept.routes.choose(x.as_matrix(), tensors, routing, options.policy, stream);
    if (needs) {
        needs->await_ids(routes);
    }
    gather->start(stream);
    routes.wait(stream);
    kept.routes.sort(stream);
    steps.consume(*gather, stream, [&](Range arrived) {
        banks.for_each([&](const ExpertBank& bank) { bank.expand(gather->buffer(), arrived, stream); });
    });

    if (sliced) {
        sliced->run(banks, kept.routes, stream);
    } else {
        CombineRows combine = banks.sum_into(reduction);
        combine.weights = MatrixRef(kept.routes.weights());
        combine.shared_weights = MatrixRef(kept.routes.shared_weights());
        steps.produce(*reduction.pipeline, stream, [&](Range wanted) {
            banks.for_each([&](const ExpertBank& bank) { bank.contract(wanted, stream); });
            combine.tokens = wanted;
            RoutingKernels::of(stream.device()).run(combine, stream);
        });
        reduction.pipeline->finish(stream);
    }
    kept.routes.report(routing, stream);
    return with_fused_norm(save(moe_kind, tokens, x, options, std::move(kept)), y, options);
}

}  // namespace weft

#pragma once

#include "layers/common/parameter_gradients.hpp"
#include "layers/common/weights.hpp"
#include "layers/experts/routes.hpp"

namespace weft::detail {

/// From the gradients of the routing weights to those of the routers, and to their term of dx.
/// Each rank works on its block of the tokens, also where all hold all.
class RouterBackward {
public:
    /// Allocates, and prepares the GEMMs. It borrows its arguments.
    RouterBackward(const BackwardCall& call, const MoeTensors& tensors, const Routes& routes,
                   const RoutingGradients& wanted, bool wants_dx, bool accumulate, Stream& stream);

    /// Where this rank's partial sum of the weights' gradients goes, shaped like Routes::weights(). Absent if
    /// nothing needs them.
    const TensorView& weight_gradients() const { return weight_gradients_; }
    /// Starts their sum over the ranks.
    void start_sum(Stream& stream);
    /// Takes that sum to the logits, and on to input_gradient().
    void run(Stream& stream);
    /// [block, features] in the type of the partial sums, or absent.
    const TensorView& input_gradient() const { return input_gradient_; }
    /// Collective.
    void parameter_gradients(Stream& stream);

private:
    /// This rank's block, from a matrix of its own tokens.
    TensorView block_of(const TensorView& own) const;

    const Tokens& tokens_;
    const MoeTensors& tensors_;
    const Routes& routes_;
    const RoutingGradients& wanted_;
    bool accumulate_;
    Tensor weight_gradients_;
    Tensor logit_gradients_;  // Absent unless something needs them, like the next two.
    Tensor shared_logit_gradients_;
    Tensor input_gradient_;
    WorkingWeights weights_;
    std::optional<PreparedGemm> to_input_;
    std::optional<ParameterGradients> parameter_gradients_;
    Pending sum_;  // After weight_gradients_, so that it is joined before they are freed.
};

}  // namespace weft::detail

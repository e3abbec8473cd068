#pragma once

// A mixture of experts. A router picks `top_k` gated or plain MLPs for each token, and y is the weighted sum
// of their outputs. <weft/layer.hpp> has the rules for all calls, and docs/experts.md the formulas.
//
// No token is dropped and nothing waits on the host, so a captured graph replays on any routing.
// Below, "own tokens" are this rank's under sequence parallelism, and all tokens without it.

#include <cstdint>
#include <optional>

#include <weft/grouped_gemm.hpp>
#include <weft/layer.hpp>
#include <weft/routing_rule.hpp>

namespace weft {

/// How the ranks divide the experts' weights. Shared experts are always split by hidden features.
enum class ExpertSplit : std::uint8_t {
    experts,  ///< Each rank holds whole experts, as Partition::balanced deals them. It may hold none.
    hidden,   ///< Each rank holds some hidden features of every expert.
};

/// The options of a ParallelMoe.
struct MoeOptions {
    std::int64_t features = 0;                   ///< Of x and of y.
    std::int64_t hidden_features = 0;            ///< Of one expert, over all ranks.
    RoutingRule routing{};                       ///< With the number of experts.
    Activation activation = Activation::swiglu;  ///< Of all experts.
    std::optional<SwigluClamp> clamp{};          ///< Only with swiglu.
    DType dtype = DType::f32;                    ///< The working type.
    bool expert_bias = false;                    ///< Whether the routed experts' projections have biases.
    bool router = true;                          ///< False has none, so every forward is given its weights.
    bool f32_router = false;   ///< Keeps the routers in f32, whatever the other parameters are.
    bool router_bias = false;  ///< Whether the logits have a bias.
    bool choice_bias = false;  ///< Whether a bias steers the choice of experts, but not their weights.
    std::int64_t shared_hidden_features = 0;   ///< Of an MLP that every token passes through. 0 is none.
    bool shared_router = false;                ///< Whether that MLP has the weight sigmoid(x v), and not 1.
    ExpertSplit split = ExpertSplit::experts;  ///< Of the routed experts.
    std::int64_t multiple_of = 1;  ///< Where hidden features are split, a rank holds a multiple of this many.
    /// `formats` are for the experts: one for all, or one each for up, gate, down and then the shared ones.
    ParameterOptions parameters{};
};

/// What a forward is told about its routing, and what it reports. Each tensor is optional, with any strides,
/// and all ranks leave out the same ones. The first four are shaped like x, with top_k in place of its
/// features.
struct Routing {
    /// i32 or i64: the experts of each token, in place of the router's choice. An id that names no expert,
    /// such as -1, adds nothing to y, to a load or to a gradient.
    TensorView ids{};
    /// In any compute type: the weights of those ids, used as they are. The router then takes no part.
    TensorView weights{};
    TensorView chosen_ids{};      ///< Output, i32 or i64: the ids that were used, best first.
    TensorView chosen_weights{};  ///< Output, in any compute type: their weights.
    TensorView loads{};           ///< Output [experts], i32 or i64: how many of all ranks' tokens chose each.
    /// Output, one f32: experts * the sum over them of (load / tokens) * (mean probability), over all ranks'
    /// tokens. An even router gives top_k. Not with `weights`.
    TensorView auxiliary_loss{};
};

/// The gradients that go with a Routing. Each is optional.
struct RoutingGradients {
    /// One f32 on the device: the coefficient of the auxiliary loss in the total loss.
    TensorView auxiliary_loss{};
    TensorView weights{};  ///< Output, in any compute type: that of the weights, and shaped like them.
};

/// Its parameters, with "weight" or "bias" after each dot:
///   "router." [experts, features], and "router.choice_bias", which is f32 and has no gradient;
///   "up." and "gate." [experts, hidden, features], and "down." [experts, features, hidden];
///   "shared.up.", "shared.gate." and "shared.down." as in a ParallelMlp, and "shared.router." [1, features].
/// Every rank holds the routers whole, and gets the same bits of their whole gradients.
class ParallelMoe : public Layer {
public:
    /// Throws InvalidArgument for options that contradict each other.
    ParallelMoe(const Group& group, const MoeOptions& options);

    /// As it was constructed.
    const MoeOptions& options() const { return options_; }

    /// x and y are [own tokens, features]. For inference, y may be the same view as x. Levels 0 and 1 of
    /// `recompute` both keep only the routing and the activation's inputs. It refuses `skip_bias_add`.
    Saved forward(const TensorView& x, const TensorView& y, Stream& stream,
                  const ForwardOptions& options = {}, const Routing& routing = {});
    /// dy and dx are shaped like x. dx may be the same view as dy, or absent if it is not wanted.
    void backward(Saved&& saved, const TensorView& dy, const TensorView& dx, Stream& stream,
                  const BackwardOptions& options = {}, const RoutingGradients& routing = {});

private:
    MoeOptions options_;
};

/// This rank's part of some experts. For routed ones, every tensor has a first axis of this rank's experts.
struct ExpertTensors {
    LinearTensors up{};    ///< A weight is [this rank's hidden, features].
    LinearTensors gate{};  ///< Shaped like up. For gated activations only.
    LinearTensors down{};  ///< A weight is [features, this rank's hidden]. A bias is whole.
};

/// This rank's part of a mixture of experts, in the caller's own memory.
struct MoeTensors {
    RoutingRule routing{};                       ///< With the number of experts over all ranks.
    ExpertSplit split = ExpertSplit::experts;    ///< Hidden features may be split in any way.
    Activation activation = Activation::swiglu;  ///< Of all experts.
    std::optional<SwigluClamp> clamp{};          ///< Only with swiglu.
    LinearTensors router{};         ///< The weight is [experts, features]. Optional if weights are given.
    TensorView choice_bias{};       ///< [experts], and optional.
    ExpertTensors experts{};        ///< The routed ones.
    ExpertTensors shared{};         ///< Optional.
    LinearTensors shared_router{};  ///< The weight is [1, features]. Optional.
    /// With ExpertSplit::experts: Partition::balanced deals the experts to 8 slices, and then those to the
    /// ranks, as ParameterOptions::whole_slices does.
    bool whole_slices = false;
};

/// As ParallelMoe::forward. The working type is that of x.
Saved moe_forward(const Group& group, const TensorView& x, const MoeTensors& tensors, const TensorView& y,
                  Stream& stream, const ForwardOptions& options = {}, const Routing& routing = {});
/// As ParallelMoe::backward.
void moe_backward(Saved&& saved, const MoeTensors& tensors, const TensorView& dy, const TensorView& dx,
                  Stream& stream, const BackwardOptions& options = {}, const RoutingGradients& routing = {});

}  // namespace weft

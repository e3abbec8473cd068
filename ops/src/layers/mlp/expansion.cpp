#include "layers/mlp/expansion.hpp"

#include <utility>

#include "kernels/activation/kernels.hpp"
#include "layers/linear/column_problems.hpp"

namespace weft::detail {

Expansion::Expansion(const Operand& x, Pipeline& gather, const MlpTensors& tensors,
                     const WorkingWeights& weights, const PreActivations& kept, const TensorView& output,
                     const GemmPolicy& policy, Stream& stream, const WorkingInput* next)
    : gather_(gather) {
    if (!tensors.up.lora_a && !tensors.gate.lora_a) {
        GemmProblem problem = expansion_problem(x, tensors, weights, kept, output, policy);
        problem.quantized_output = next != nullptr ? next->as_output() : std::nullopt;
        gemm_.emplace(problem, stream, &gather);
        return;
    }
    const Expansions expansions = expansions_of(tensors);
    Tensor unkept = kept.z ? Tensor()
                           : Tensor(pre_activation_shape(tensors.activation, output.size(0), output.size(1)),
                                    output.dtype(), stream);
    const PreActivations inputs = kept.z ? kept : PreActivations(tensors.activation, unkept);
    const std::vector<TensorView> sums{inputs.z, inputs.g};
    gemm_.emplace(column_forward_problems(x, expansions, weights, sums, {.policy = policy}).split, stream,
                  &gather);
    adapted_ = std::make_unique<Adapted>(Adapted{tensors.activation,
                                                 std::move(unkept),
                                                 inputs,
                                                 output,
                                                 {Pass::forward, expansions, {&x.values, 1}, policy, stream},
                                                 next});
    adapted_->adapters.add_into(sums, stream);
}

void Expansion::run(Stream& stream) {
    gemm_->run(stream);
    if (adapted_) {
        gather_.finish(stream);
        adapted_->adapters.run(stream);
        activate(adapted_->activation, adapted_->inputs.z, adapted_->inputs.g, adapted_->output, stream);
        if (adapted_->next != nullptr) {
            adapted_->next->quantize(stream);
        }
    }
}

}  // namespace weft::detail

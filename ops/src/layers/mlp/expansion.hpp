#pragma once

#include "layers/common/working_input.hpp"
#include "layers/lora/adapters.hpp"
#include "layers/mlp/mlp_parts.hpp"

namespace weft::detail {

/// An MLP's first half, prepared: from the gathered x to the activation's `output`. That is one GEMM, unless
/// adapters must add their share before the activation.
class Expansion {
public:
    /// x stands for the buffer of `gather`, which must outlive this. `kept` may be absent. `next` is the
    /// output as the second GEMM takes it. If that is quantised, run() makes it, and need not write `output`.
    Expansion(const Operand& x, Pipeline& gather, const MlpTensors& tensors, const WorkingWeights& weights,
              const PreActivations& kept, const TensorView& output, const GemmPolicy& policy, Stream& stream,
              const WorkingInput* next = nullptr);

    void run(Stream& stream);

private:
    /// What it takes to run the activation apart from the GEMM.
    struct Adapted {
        Activation activation;
        Tensor unkept;
        PreActivations inputs;
        TensorView output;
        AdapterProducts adapters;
        const WorkingInput* next;
    };

    Pipeline& gather_;
    std::unique_ptr<Adapted> adapted_;
    std::optional<PreparedGemm> gemm_;
};

}  // namespace weft::detail

#pragma once

#include "gemm/engine.hpp"
#include "kernels/grouped/kernels.hpp"

namespace weft::detail {

/// Runs grouped products on the kernels of the GPU's architecture where they suit, and else on the portable
/// ones.
class GroupedMultiplier {
public:
    /// It may load kernels, as PerDevice::of() says.
    explicit GroupedMultiplier(const Device& device)
        : engine_(GemmEngine::of(device)), portable_(GroupedKernels::of(device)) {}

    void run(const GroupedProduct& product, Stream& stream) const {
        if (!product.is_empty() && !engine_.run_own_kernel(product, stream)) {
            portable_.run(product, stream);
        }
    }
    void run(const GroupSums& sums, Stream& stream) const { portable_.run(sums, stream); }

private:
    GemmEngine& engine_;
    const GroupedKernels& portable_;
};

}  // namespace weft::detail

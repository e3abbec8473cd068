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
        // All kernels walk k in order, but they apply scales at different points.
        const bool must_be_portable =
            product.epilogue.is_invariant &&
            (product.b[0].format.type != WeightType::plain || product.b[1].format.type != WeightType::plain);
        if (!product.is_empty() && (must_be_portable || !engine_.run_own_kernel(product, stream))) {
            portable_.run(product, stream);
        }
    }
    void run(const GroupSums& sums, Stream& stream) const { portable_.run(sums, stream); }

private:
    GemmEngine& engine_;
    const GroupedKernels& portable_;
};

}  // namespace weft::detail

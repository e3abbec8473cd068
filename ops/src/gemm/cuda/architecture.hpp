#pragma once

#include <memory>

#include "gemm/plan.hpp"

namespace weft::detail {

struct GroupedProduct;

/// Weft's own GEMM kernels for one GPU, loaded. Nothing else asks which architecture a GPU has.
class ArchitectureKernels {
public:
    struct Offer {
        GemmPlans plans{};  ///< The most promising first. None if the problem does not suit the kernels.
        bool beats_blas =
            false;  ///< The rule that stands in for timing: whether the first should beat cuBLASLt.
        bool beats_scaled_blas =
            false;  ///< The same where cuBLASLt takes the quantised operands as they are.
    };

    ArchitectureKernels() = default;
    ArchitectureKernels(const ArchitectureKernels&) = delete;
    ArchitectureKernels& operator=(const ArchitectureKernels&) = delete;
    virtual ~ArchitectureKernels() = default;

    /// For a simplified problem with no empty axis. The plans borrow this.
    virtual Offer offer(const GemmProblem& problem, const Device& device) = 0;

    /// For a product that is not empty. Returns false, having queued nothing, if it does not suit the
    /// kernels.
    virtual bool run(const GroupedProduct& product, Stream& stream) = 0;
};

// One for each architecture. Each gives null for another GPU, or if the build or the driver cannot run its
// kernels.

std::unique_ptr<ArchitectureKernels> load_sm90_kernels(const Device& device);

}  // namespace weft::detail

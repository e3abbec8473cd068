#pragma once

// How Weft's own Hopper kernels enter gemm's plans.

#include <vector>

#include "gemm/cuda/architecture.hpp"
#include "gemm/sm90/claim_counters.hpp"
#include "gemm/sm90/configs.hpp"

namespace weft::detail::sm90 {

class Sm90Kernels final : public ArchitectureKernels {
public:
    /// Loads them on the current GPU, which has compute capability 9.0.
    explicit Sm90Kernels(const Device& device);

    Offer offer(const GemmProblem& problem, const Device& device) override;
    bool run(const GroupedProduct& product, Stream& stream) override;

    const GpuLimits& limits() const { return limits_; }
    /// `config` is one of configs_for(given), or TileKind::scaled where that suits. The plan borrows this.
    SharedPlan make_plan(const GemmProblem& given, const Config& config, const Device& device);

private:
    std::vector<KernelRow> table_;
    GpuLimits limits_;
    ClaimCounters counters_;
};

}  // namespace weft::detail::sm90

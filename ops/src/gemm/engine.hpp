#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "check.hpp"
#include "gemm/blas_call.hpp"
#include "gemm/plan.hpp"
#include "gemm/plan_cache.hpp"
#include "kernels/support/per_device.hpp"

namespace weft::detail {

struct GroupedProduct;

/// The plan that runs such a problem on any device, unless it is flagged.
const SharedPlan& general_plan(const GemmProblem& problem);

/// A device's GEMM back end, and the plans that have been chosen on it. Thread-safe.
class GemmEngine : public PerDevice<GemmEngine> {
public:
    static std::shared_ptr<GemmEngine> for_cpu();
    static std::shared_ptr<GemmEngine> for_cuda(const Device& device);

    /// The plan for a simplified problem; null only if it is flagged and no single launch can run it.
    /// The first time that a size class is met, its plan runs on scratch memory, which loads its kernels. If
    /// the policy allows, all candidates are timed there.
    SharedPlan plan(const GemmProblem& problem, Stream& stream);

    /// The same without the plans that cut up an invariant problem, so also null if that suits no kernel.
    SharedPlan direct_plan(const GemmProblem& problem, Stream& stream);

    /// Throws unless the device has a product with a fixed order for operands of this type.
    virtual void check_invariant(const Check& /*check*/, DType /*operands*/) const {}

    /// The plans that can run the problem under its policy: at least one, unless it is flagged or invariant.
    /// The first is the choice by rule. Each needs prepare() before it runs, and may leave a quantized_output
    /// to plan().
    virtual GemmPlans candidates(const GemmProblem& problem, const Device& device) = 0;

    /// Returns false, having queued nothing, if the BLAS has no kernel for this mix of types and alignments.
    virtual bool call_blas(const BlasCall& call, Stream& stream) = 0;

    /// As ArchitectureKernels::run(), on any device.
    virtual bool run_own_kernel(const GroupedProduct& /*product*/, Stream& /*stream*/) { return false; }

    /// Adds to the number of live TuningPauses.
    void count_tuning_pauses(int change) { tuning_pauses_ += change; }

private:
    struct Entry {
        SharedPlan plan{};
        bool is_provisional = false;  ///< Taken by rule while autotuning was not possible.
    };
    struct Winner {
        std::string_view name{};
        int variant = 0;
    };

    /// Whether kernels load on first use, or have variants to time.
    virtual bool needs_warm_up() const = 0;

    Entry choose(const GemmProblem& problem, Stream& stream);
    bool may_tune(const Stream& stream) const;

    PlanCache<Entry> by_exact_shape_;
    PlanCache<Winner> by_size_class_;
    std::atomic<int> tuning_pauses_ = 0;
};

}  // namespace weft::detail

// GEMM on a GPU: cuBLASLt, and the kernels of the GPU's architecture if Weft has any.

#include <utility>

#include "cuda/cuda_support.hpp"
#include "gemm/cublaslt/fp8_matmul.hpp"
#include "gemm/cublaslt/lt_epilogue_plan.hpp"
#include "gemm/cublaslt/lt_scaled_plan.hpp"
#include "gemm/cuda/architecture.hpp"
#include "gemm/engine.hpp"
#include "kernels/activation/kernels.hpp"
#include "kernels/quantize/kernels.hpp"

namespace weft::detail {
namespace {

class CudaEngine final : public GemmEngine {
public:
    explicit CudaEngine(const Device& device)
        : cublaslt_(device),
          lt_epilogue_plan_(make_lt_epilogue_plan(cublaslt_)),
          own_kernels_(load_sm90_kernels(device)),
          has_fp8_cores_(10 * gpu_attribute(cudaDevAttrComputeCapabilityMajor, device) +
                             gpu_attribute(cudaDevAttrComputeCapabilityMinor, device) >=
                         89) {
        // Loads what plans launch beside the BLAS.
        ActivationKernels::of(device);
        ColumnSumKernels::of(device);
        QuantizeKernels::of(device);
    }

    bool call_blas(const BlasCall& call, Stream& stream) override {
        if (is_fp8(call.a.values.dtype())) {
            return (has_fp8_cores_ && suits_fp8_kernels(call) && cublaslt_.run(call, {}, stream)) ||
                   run_widened(cublaslt_, call, stream);
        }
        return cublaslt_.run(call, {}, stream);
    }

    void check_invariant(const Check& check, DType operands) const override {
        check.that(own_kernels_ != nullptr,
                   "policy.invariant is set, but only the Hopper kernels have a fixed order on a GPU, and "
                   "this GPU or this build has none");
        check.that(operands == DType::bf16 || operands == DType::f16,
                   "policy.invariant is set, which on a GPU takes bf16 or f16, but the operands are {}",
                   operands);
    }

    GemmPlans candidates(const GemmProblem& problem, const Device& device) override {
        // Neither cuBLASLt nor the kernels for block scales promise an order.
        if (problem.policy.invariant) {
            if (problem.has_block_scales()) {
                return problem.flagged != nullptr ? GemmPlans{} : GemmPlans{general_plan(problem)};
            }
            return own_kernels_ ? own_kernels_->offer(problem, device).plans : GemmPlans{};
        }
        const GemmPath path = problem.policy.path;
        ArchitectureKernels::Offer own;
        if (own_kernels_ && (path == GemmPath::automatic || path == GemmPath::hopper)) {
            own = own_kernels_->offer(problem, device);
        }
        GemmPlans plans = std::move(own.plans);
        if (problem.flagged != nullptr) {
            return plans;
        }
        const bool takes_lt_features = path == GemmPath::automatic || path == GemmPath::cublaslt_epilogue;
        const SharedPlan scaled =
            takes_lt_features && has_fp8_cores_ ? make_lt_scaled_plan(problem, cublaslt_, device) : nullptr;
        if (scaled || path == GemmPath::automatic) {
            plans.insert((scaled ? own.beats_scaled_blas : own.beats_blas) ? plans.end() : plans.begin(),
                         scaled ? scaled : general_plan(problem));
        }
        if (scaled && path == GemmPath::automatic) {
            plans.push_back(general_plan(problem));
        }
        if (takes_lt_features && has_lt_epilogue(problem)) {
            plans.push_back(lt_epilogue_plan_);
        }
        if (plans.empty()) {
            plans.push_back(general_plan(problem));
        }
        return plans;
    }

    bool run_own_kernel(const GroupedProduct& product, Stream& stream) override {
        return own_kernels_ && own_kernels_->run(product, stream);
    }

private:
    bool needs_warm_up() const override { return true; }

    CublasLt cublaslt_;
    SharedPlan lt_epilogue_plan_;
    std::unique_ptr<ArchitectureKernels> own_kernels_;  // May be null.
    bool has_fp8_cores_;
};

}  // namespace

std::shared_ptr<GemmEngine> GemmEngine::for_cuda(const Device& device) {
    const CurrentGpu current(device);
    const OutsideCapture outside;
    return std::make_shared<CudaEngine>(device);
}

}  // namespace weft::detail

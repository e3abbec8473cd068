#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "gemm/problem.hpp"

namespace weft::detail {

/// One way to run the simplified problems that share an exact PlanKey: a kernel with its configuration and
/// all that can be worked out without the tensors' addresses. Immutable, so threads share it.
class GemmPlan {
public:
    GemmPlan() = default;
    GemmPlan(const GemmPlan&) = delete;
    GemmPlan& operator=(const GemmPlan&) = delete;
    virtual ~GemmPlan() = default;

    /// As describe_gemm gives it.
    virtual std::string_view name() const = 0;
    /// Tells apart the candidates of one name. Autotuning at one size picks the same variant at those near
    /// it.
    virtual int variant() const { return 0; }
    /// Whether run() writes a problem's quantized_output. If not, the engine adds a kernel that does.
    virtual bool quantizes_output() const { return false; }
    /// Chooses the plans of any smaller problems that run() makes, so it may tune. Touches no tensor.
    virtual void prepare(const GemmProblem& /*problem*/, Stream& /*stream*/) const {}
    virtual void run(const GemmProblem& problem, Stream& stream) const = 0;
};

using SharedPlan = std::shared_ptr<const GemmPlan>;
using GemmPlans = std::vector<SharedPlan>;

/// BLAS calls, then element-wise kernels. It runs any problem without flags or block scales, on any device.
const SharedPlan& unfused_plan();

}  // namespace weft::detail

#include "gemm/cublaslt/lt_epilogue_plan.hpp"

#include "aliasing.hpp"
#include "gemm/plan_cache.hpp"
#include "kernels/support/packed_rows.hpp"

namespace weft::detail {

namespace {

bool fits_as_pre_activation(const TensorView& matrix) {
    return is_row_major(matrix) && has_packed_rows(matrix);
}

class LtEpiloguePlan final : public GemmPlan {
public:
    explicit LtEpiloguePlan(CublasLt& cublaslt) : cublaslt_(cublaslt) {}

    std::string_view name() const override { return "cublaslt-epilogue"; }
    void run(const GemmProblem& problem, Stream& stream) const override;

private:
    CublasLt& cublaslt_;
};

void LtEpiloguePlan::run(const GemmProblem& problem, Stream& stream) const {
    BlasCall matmul{.a = problem.a.front().values,
                    .b = problem.b.front().values,
                    .d = problem.d.front().values,
                    .policy = problem.policy,
                    .tunes = problem.tunes_blas};
    LtActivation activation;
    const auto* backward = problem.epilogue<ActivationGradientEpilogue>();
    if (backward != nullptr) {
        activation = {CUBLASLT_EPILOGUE_DGELU, backward->pre_activation};
    } else if (const auto* forward = problem.epilogue<ActivationEpilogue>()) {
        const cublasLtEpilogue_t gelu =
            forward->pre_activation ? CUBLASLT_EPILOGUE_GELU_AUX : CUBLASLT_EPILOGUE_GELU;
        activation = {forward->activation == Activation::relu ? CUBLASLT_EPILOGUE_RELU : gelu,
                      forward->pre_activation};
        matmul.bias = forward->bias;
    }
    if (!cublaslt_.run(matmul, activation, stream)) {
        unfused_plan()->run(problem, stream);
    } else if (backward != nullptr && backward->bias_gradient) {
        // A pass of its own: on an H100, DGELU_BGRAD takes several times as long, and it cannot accumulate.
        column_sums({matmul.d, backward->bias_gradient, backward->accumulate_bias_gradients}, stream);
    }
}

}  // namespace

bool has_lt_epilogue(const GemmProblem& problem) {
    // cuBLASLt's GELU is not documented to be as accurate as f32 needs, and FP8 takes no activation.
    if (problem.has_block_scales() || size_of(problem.operand_type()) != 2 ||
        !blas_layout(problem.a.front().values) || !blas_layout(problem.b.front().values) ||
        !is_row_major(problem.d.front().values)) {
        return false;
    }
    if (const auto* forward = problem.epilogue<ActivationEpilogue>()) {
        const TensorView& bias = forward->bias;
        if (bias && (bias.dtype() != problem.operand_type() || !bias.is_contiguous() ||
                     pointer_alignment(bias) < 16)) {
            return false;
        }
        const bool gelu = forward->activation == Activation::gelu_tanh;
        return forward->pre_activation ? gelu && fits_as_pre_activation(forward->pre_activation)
                                       : gelu || forward->activation == Activation::relu;
    }
    // Not in place: cuBLASLt may write the product to d first, and read the pre-activation in a second
    // kernel.
    const auto* backward = problem.epilogue<ActivationGradientEpilogue>();
    return backward != nullptr && backward->activation == Activation::gelu_tanh &&
           !backward->activation_output && fits_as_pre_activation(backward->pre_activation) &&
           !same_view(backward->pre_activation, problem.d.front().values);
}

SharedPlan make_lt_epilogue_plan(CublasLt& cublaslt) {
    return std::make_shared<LtEpiloguePlan>(cublaslt);
}

}  // namespace weft::detail

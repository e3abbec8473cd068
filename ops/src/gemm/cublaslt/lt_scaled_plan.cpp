#include "gemm/cublaslt/lt_scaled_plan.hpp"

#include <array>
#include <optional>
#include <utility>

#include <weft/copy.hpp>

#include "aliasing.hpp"
#include "gemm/cublaslt/fp8_matmul.hpp"
#include "gemm/cublaslt/lt_scales.hpp"
#include "gemm/dequantizing_plan.hpp"
#include "gemm/engine.hpp"
#include "gemm/prepared_gemm.hpp"
#include "gemm/problem_views.hpp"
#include "gemm/quantized_output.hpp"
#include "kernels/activation/kernels.hpp"
#include "kernels/quantize/cuda_block_scale.hpp"
#include "sum.hpp"

namespace weft::detail {
namespace {

/// The tiles of b, then the gate.
std::vector<Operand> weights_in(const GemmProblem& problem) {
    std::vector<Operand> weights(problem.b.begin(), problem.b.end());
    if (problem.quantized_gate) {
        weights.push_back(*problem.quantized_gate);
    }
    return weights;
}

/// The product of the tokens and one weight at a time.
class ScaledProducts {
public:
    ScaledProducts(const GemmProblem& problem, ScaleMode mode, CublasLt& cublaslt, Stream& stream)
        : problem_(problem),
          weights_(weights_in(problem)),
          scales_(mode, problem.a.front(), weights_, stream),
          mode_(mode),
          cublaslt_(cublaslt),
          stream_(stream) {}

    /// d = the product with weight `j` + bias + residual + old_d, summed in fp32.
    void run(std::size_t j, const TensorView& d, const LinearEpilogue& epilogue,
             const TensorView& old_d = {}) {
        if (!(old_d && epilogue.residual) &&
            multiply(j, weights_[j].values, d, old_d ? old_d : epilogue.residual, epilogue.bias)) {
            return;
        }
        const Tensor product(d.shape(), DType::f32, stream_);
        if (!multiply(j, weights_[j].values, product, {}, {})) {
            const TuningPause pause(stream_.device());
            dequantizing_plan()->run(
                {.a = problem_.a, .b = weights_[j], .d = Output{product}, .policy = problem_.policy},
                stream_);
        }
        sum_in_order(std::array<TensorView, 4>{product, epilogue.bias.broadcast_to(d.shape()),
                                               epilogue.residual, old_d},
                     d, stream_);
    }

    /// The products with the first two weights, as one GEMM, which fills a GPU with fewer rows. Returns
    /// false, having written neither, unless the weights, the products and the biases all lie side by side.
    bool run_pair(TensorView first, const TensorView& second, TensorView bias,
                  const TensorView& second_bias) {
        TensorView both = weights_[0].values;
        return ends_on_block(mode_, both.size(0)) && join_views(both, weights_[1].values, 0) &&
               join_views(first, second, 1) && join_views(bias, second_bias, 0) &&
               multiply(0, both, first, {}, bias);
    }

private:
    /// With the scales from those of weight `j` on. Returns false, with d unchanged, if cuBLASLt cannot do
    /// it.
    bool multiply(std::size_t j, const TensorView& weight, const TensorView& d, const TensorView& addend,
                  const TensorView& bias) {
        BlasCall call{.a = {problem_.a.front().values, scales_.of_tokens()},
                      .b = {weight.transposed(), scales_.of_weight(j)},
                      .d = d,
                      .addend = addend,
                      .bias = bias,
                      .policy = problem_.policy,
                      .tunes = problem_.tunes_blas,
                      .scale_mode = mode_};
        if (!suits_fp8_kernels(call) || (addend && addend.dtype() != d.dtype()) ||
            (bias && (bias.dtype() != d.dtype() || !bias.is_contiguous() || pointer_alignment(bias) < 16))) {
            return false;
        }
        // In place, cuBLASLt would round the product first. A copy costs less than a product in f32.
        Tensor apart;
        if (adds_in_place(call) && d.dtype() != DType::f32) {
            call.addend = apart = Tensor(d.shape(), d.dtype(), stream_);
            copy(d, apart, stream_);
        }
        return cublaslt_.run(call, {}, stream_);
    }

    const GemmProblem& problem_;
    std::vector<Operand> weights_;
    LtScales scales_;
    ScaleMode mode_;
    CublasLt& cublaslt_;
    Stream& stream_;
};

void run_activated(const GemmProblem& problem, const ActivationEpilogue& epilogue, ScaledProducts& products,
                   Stream& stream) {
    const TensorView& d = problem.d.front().values;
    const std::int64_t n = d.size(1);
    TensorView z = epilogue.pre_activation ? epilogue.pre_activation : d;
    TensorView gate = epilogue.gate_pre_activation;
    Tensor unsaved;
    if (problem.quantized_gate && !gate) {
        unsaved = Tensor({d.size(0), epilogue.pre_activation ? n : 2 * n}, d.dtype(), stream);
        z = epilogue.pre_activation ? z : unsaved.columns({0, n});
        gate = unsaved.columns({unsaved.size(1) - n, unsaved.size(1)});
    }
    if (!gate || !products.run_pair(z, gate, epilogue.bias, epilogue.gate_bias)) {
        products.run(0, z, {.bias = epilogue.bias});
        if (gate) {
            products.run(1, gate, {.bias = epilogue.gate_bias});
        }
    }
    if (problem.quantized_output) {
        launch_activate_and_quantize(epilogue.activation, z, gate,
                                     quantization_of(*problem.quantized_output, d), stream);
    } else {
        activate(epilogue.activation, z, gate, d, stream);
    }
}

class LtScaledPlan final : public GemmPlan {
public:
    LtScaledPlan(ScaleMode mode, CublasLt& cublaslt) : mode_(mode), cublaslt_(cublaslt) {}

    std::string_view name() const override { return "cublaslt-scaled"; }
    bool quantizes_output() const override { return true; }

    void prepare(const GemmProblem& problem, Stream& stream) const override {
        if (const std::optional<GemmProblem> rest = last_rows(problem)) {
            GemmEngine::of(stream.device()).plan(*rest, stream);
        }
    }

    void run(const GemmProblem& problem, Stream& stream) const override {
        const std::optional<GemmProblem> rest = last_rows(problem);
        if (!rest) {
            run_whole(problem, stream);
            return;
        }
        run_whole(rows_of(problem, {0, problem.m() - rest->m()}), stream);
        const TuningPause pause(stream.device());  // Communication may be in flight.
        GemmEngine::of(stream.device()).plan(*rest, stream)->run(*rest, stream);
    }

private:
    /// The few rows past the last multiple of the mode's unit, if there are any. Another plan takes them.
    std::optional<GemmProblem> last_rows(const GemmProblem& problem) const {
        const std::int64_t m = problem.m();
        const std::int64_t count = m % row_unit(mode_);
        return count == 0 ? std::nullopt : std::optional(rows_of(problem, {m - count, m}));
    }

    void run_whole(const GemmProblem& problem, Stream& stream) const {
        ScaledProducts products(problem, mode_, cublaslt_, stream);
        if (const auto* forward = problem.epilogue<ActivationEpilogue>()) {
            run_activated(problem, *forward, products, stream);
            return;
        }
        for (std::size_t j = 0; j < problem.d.columns(); ++j) {
            const TensorView& d = problem.d(0, j).values;
            products.run(j, d, *problem.epilogue<LinearEpilogue>(0, j),
                         problem.accumulate ? d : TensorView());
        }
    }

    ScaleMode mode_;
    CublasLt& cublaslt_;
};

}  // namespace

SharedPlan make_lt_scaled_plan(const GemmProblem& problem, CublasLt& cublaslt, const Device& device) {
    const Operand& a = problem.a.front();
    const auto* forward = problem.epilogue<ActivationEpilogue>();
    // FP8 tensor cores keep about 14 bits of a sum, which is too few for a layer in f32.
    if (!a.blocks || size_of(a.blocks->working_type) != 2 || problem.a.size() > 1 ||
        (forward != nullptr ? static_cast<bool>(forward->gate_b)
                            : problem.epilogue<LinearEpilogue>() == nullptr)) {
        return nullptr;
    }
    const std::optional<ScaleMode> mode = scale_mode_for(a, weights_in(problem), device);
    return mode && problem.m() >= row_unit(*mode) ? std::make_shared<LtScaledPlan>(*mode, cublaslt) : nullptr;
}

}  // namespace weft::detail

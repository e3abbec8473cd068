#include "gemm/quantized_output.hpp"

#include <utility>

#include "kernels/quantize/block_scale_kernels.hpp"

namespace weft::detail {
namespace {

class ThenQuantizing final : public GemmPlan {
public:
    explicit ThenQuantizing(SharedPlan plan) : plan_(std::move(plan)) {}

    std::string_view name() const override { return plan_->name(); }
    int variant() const override { return plan_->variant(); }
    bool quantizes_output() const override { return true; }
    void prepare(const GemmProblem& problem, Stream& stream) const override {
        plan_->prepare(problem, stream);
    }

    void run(const GemmProblem& problem, Stream& stream) const override {
        plan_->run(problem, stream);
        const TensorView& d = problem.d.front().values;
        if (problem.quantized_output && d.element_count() > 0) {
            BlockScaleKernels::of(stream.device())
                .quantize_input(quantization_of(*problem.quantized_output, d), stream);
        }
    }

private:
    SharedPlan plan_;
};

}  // namespace

InputQuantization quantization_of(const QuantizedOutput& output, const TensorView& d) {
    return {.scaling = output.scaling,
            .tokens = d.size(0),
            .features = d.size(1),
            .blocks = output.scales.size(1),
            .x = MatrixRef(d),
            .values = MatrixRef(output.values),
            .scales = MatrixRef(output.scales),
            .fixed_scales = {static_cast<const float*>(output.fixed_scale.data())}};
}

SharedPlan with_quantized_output(const SharedPlan& plan, const GemmProblem& problem) {
    return problem.quantized_output && !plan->quantizes_output() ? std::make_shared<ThenQuantizing>(plan)
                                                                 : plan;
}

}  // namespace weft::detail

#include <weft/gemm.hpp>

#include "gemm/prepared_gemm.hpp"
#include "gemm/validate.hpp"

namespace weft {

namespace {

detail::PreparedGemm prepare(const TensorView& a, const TensorView& b, const TensorView& d, Stream& stream,
                             const GemmOptions& options) {
    const detail::GemmProblem problem{.a = detail::Operand(a, options.a_scale),
                                      .b = detail::Operand(b, options.b_scale),
                                      .d = detail::Output{d, options.epilogue},
                                      .accumulate = options.accumulate,
                                      .policy = options.policy};
    const detail::Check check("gemm", stream.device());
    validate(check, problem, "d");
    validate_invariance(check, options.policy, a.dtype(), stream.device());
    if (options.schedule != nullptr) {
        validate_schedule(check, *options.schedule, problem.m());
    }
    return {problem, stream, options.schedule};
}

}  // namespace

void gemm(const TensorView& a, const TensorView& b, const TensorView& d, Stream& stream,
          const GemmOptions& options) {
    prepare(a, b, d, stream, options).run(stream);
}

std::string describe_gemm(const TensorView& a, const TensorView& b, const TensorView& d, Stream& stream,
                          const GemmOptions& options) {
    return std::string(prepare(a, b, d, stream, options).describe());
}

}  // namespace weft

#include <utility>

#include <weft/gemm.hpp>

#include "gemm/prepared_gemm.hpp"

namespace weft {

namespace {

detail::PreparedGemm prepare(const TensorView& a, const TensorView& b, const TensorView& d, Stream& stream,
                             const GemmOptions& options) {
    auto problem = detail::GemmProblem::dense(a, b, d, options.epilogue, options.accumulate, options.policy);
    problem.a_scale = options.a_scale;
    if (options.b_scale) {
        problem.b_scales = {options.b_scale};
    }
    return {detail::Check("gemm", stream.device()), std::move(problem), stream, options.schedule};
}

}  // namespace

void gemm(const TensorView& a, const TensorView& b, const TensorView& d, Stream& stream,
          const GemmOptions& options) {
    prepare(a, b, d, stream, options).run(stream);
}

std::string describe_gemm(const TensorView& a, const TensorView& b, const TensorView& d, Stream& stream,
                          const GemmOptions& options) {
    return prepare(a, b, d, stream, options).describe();
}

}  // namespace weft

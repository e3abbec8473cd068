// GEMM on the CPU: OpenBLAS in fp32, with narrower operands widened first. An invariant one is Weft's own.

#include <algorithm>
#include <vector>

#include <cblas.h>

#include <weft/copy.hpp>

#include "check.hpp"
#include "cpu/host_kernels.hpp"
#include "gemm/cpu/ordered_product.hpp"
#include "gemm/engine.hpp"
#include "kernels/quantize/kernels.hpp"

namespace weft::detail {

namespace {

/// An operand in fp32: itself, or a copy with the same dense axis.
class Widened {
public:
    explicit Widened(const TensorView& matrix)
        : layout_(blas_layout(matrix).value()), data_(static_cast<const float*>(matrix.data())) {
        if (matrix.dtype() != DType::f32) {
            const TensorView rows = layout_.row_major ? matrix : matrix.transposed();
            values_.resize(static_cast<std::size_t>(rows.element_count()));
            host_copy(rows, host_view(values_.data(), rows.shape()));
            layout_.leading = rows.size(1);
            data_ = values_.data();
        }
    }

    const float* data() const { return data_; }
    blasint leading() const { return static_cast<blasint>(layout_.leading); }
    CBLAS_TRANSPOSE operation() const { return layout_.row_major ? CblasNoTrans : CblasTrans; }
    HostMatrix matrix() const {
        return layout_.row_major ? HostMatrix{data_, layout_.leading, 1}
                                 : HostMatrix{data_, 1, layout_.leading};
    }

private:
    BlasLayout layout_;
    const float* data_;
    std::vector<float> values_;
};

void host_matmul(const BlasCall& call) {
    const Widened a(call.a.values);
    const Widened b(call.b.values);
    const Shape& shape = call.d.shape();
    const auto n = static_cast<blasint>(shape[1]);
    std::vector<float> product(static_cast<std::size_t>(shape.element_count()));
    if (call.policy.invariant) {
        ordered_product(a.matrix(), b.matrix(), product.data(), shape[0], n, call.a.values.size(1));
    } else {
        cblas_sgemm(CblasRowMajor, a.operation(), b.operation(), static_cast<blasint>(shape[0]), n,
                    static_cast<blasint>(call.a.values.size(1)), 1.0F, a.data(), a.leading(), b.data(),
                    b.leading(), 0.0F, product.data(), n);
    }
    if (call.a.scale) {
        const float scale = read_scale(call.a.scale) * read_scale(call.b.scale);
        for (float& value : product) {
            value *= scale;
        }
    }

    std::vector<TensorView> terms{host_view(product.data(), shape), call.bias.broadcast_to(shape),
                                  call.addend};
    std::erase_if(terms, [](const TensorView& term) { return !term; });
    host_sum(terms, call.d);
}

class CpuEngine final : public GemmEngine {
public:
    bool call_blas(const BlasCall& call, Stream& stream) override {
        const TensorView& a = call.a.values;
        const TensorView& b = call.b.values;
        Check("gemm", stream.device())
            .that(std::max({a.size(0), a.size(1), b.size(1)}) <= INT32_MAX,
                  "{} times {} has a size past OpenBLAS's limit of 2^31 - 1", a, b);
        stream.enqueue([call] { host_matmul(call); });
        return true;
    }

    GemmPlans candidates(const GemmProblem& problem, const Device& /*device*/) override {
        return problem.flagged != nullptr || problem.k_slices > 1 ? GemmPlans{}
                                                                  : GemmPlans{general_plan(problem)};
    }

private:
    bool needs_warm_up() const override { return false; }
};

}  // namespace

std::shared_ptr<GemmEngine> GemmEngine::for_cpu() {
    return std::make_shared<CpuEngine>();
}

}  // namespace weft::detail

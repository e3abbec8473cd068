#include "gemm/cublaslt/fp8_matmul.hpp"

#include <weft/copy.hpp>

#include "kernels/quantize/kernels.hpp"
#include "matrix_ref.hpp"

namespace weft::detail {

namespace {

/// A bf16 copy with the same dense axis.
class WidenedFp8 {
public:
    WidenedFp8(const TensorView& matrix, Stream& stream) : row_major_(is_row_major(matrix)) {
        const TensorView rows = row_major_ ? matrix : matrix.transposed();
        rows_ = Tensor(rows.shape(), DType::bf16, stream);
        copy(rows, rows_, stream);
    }

    TensorView view() const { return row_major_ ? TensorView(rows_) : rows_.transposed(); }

private:
    bool row_major_;
    Tensor rows_;
};

}  // namespace

bool suits_fp8_kernels(const BlasCall& matmul) {
    const bool both_e5m2 = matmul.a.values.dtype() == DType::e5m2 && matmul.b.values.dtype() == DType::e5m2;
    const bool f32_bias = matmul.bias && matmul.bias.dtype() == DType::f32;
    const bool whole_vectors = matmul.b.values.size(0) % 16 == 0 && matmul.b.values.size(1) % 16 == 0;
    const bool dense_along_k = is_row_major(matmul.a.values) && !is_row_major(matmul.b.values);
    return !both_e5m2 && !f32_bias && whole_vectors && dense_along_k && has_aligned_rows(matmul.a.values) &&
           has_aligned_rows(matmul.b.values.transposed()) && has_aligned_rows(matmul.d) &&
           (!matmul.addend || has_aligned_rows(matmul.addend));
}

bool run_widened(CublasLt& cublaslt, const BlasCall& matmul, Stream& stream) {
    if (matmul.d.dtype() != DType::f32 || matmul.bias || matmul.addend) {
        return false;
    }
    const WidenedFp8 a(matmul.a.values, stream);
    const WidenedFp8 b(matmul.b.values, stream);
    if (!cublaslt.run(
            {.a = a.view(), .b = b.view(), .d = matmul.d, .policy = matmul.policy, .tunes = matmul.tunes}, {},
            stream)) {
        return false;
    }
    launch_apply_scales(matmul.d, matmul.a.scale, matmul.b.scale, stream);
    return true;
}

}  // namespace weft::detail

#pragma once

#include <vector>

#include <cublasLt.h>

#include "gemm/engine.hpp"

namespace weft::detail {

/// An activation that cuBLASLt applies itself. A bias in the Matmul is added to it.
struct LtActivation {
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    TensorView pre_activation{};  ///< Row-major, for the epilogues that write or read one.
};

/// Throws DeviceError, naming `call`, unless `status` is success.
void check_cublas(cublasStatus_t status, const char* call, const Device& device);

/// The descriptors of one cuBLASLt call. cuBLASLt is column-major, so they describe d' = b' a'.
class LtCall {
public:
    /// Borrows all three arguments.
    LtCall(cublasLtHandle_t handle, const Matmul& matmul, const LtActivation& activation, Stream& stream);

    /// Up to `count` algorithms that can make this call, the most promising first.
    std::vector<cublasLtMatmulAlgo_t> suggest(int count);
    /// Whether an algorithm that was chosen for a similar call can make this one.
    bool supports(const cublasLtMatmulAlgo_t& algorithm);

    cublasStatus_t launch(const cublasLtMatmulAlgo_t& algorithm, void* workspace);

private:
    template <class Value>
    void set(cublasLtMatmulDescAttributes_t attribute, const Value& value);
    void describe(cublasLtMatrixLayoutOpaque_t& layout, const TensorView& matrix);
    bool is_trusted(const cublasLtMatmulAlgo_t& algorithm) const;
    const TensorView& addend() const { return matmul_.addend ? matmul_.addend : matmul_.d; }

    cublasLtHandle_t handle_;
    const Matmul& matmul_;
    Stream& stream_;
    cublasLtMatmulDescOpaque_t operation_{};
    cublasLtMatrixLayoutOpaque_t a_{};
    cublasLtMatrixLayoutOpaque_t b_{};
    cublasLtMatrixLayoutOpaque_t addend_{};
    cublasLtMatrixLayoutOpaque_t d_{};
};

}  // namespace weft::detail

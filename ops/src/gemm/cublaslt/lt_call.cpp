#include "gemm/cublaslt/lt_call.hpp"

#include <algorithm>
#include <array>

#include <weft/cuda_interop.hpp>

#include "check.hpp"
#include "cuda/cuda_support.hpp"

namespace weft::detail {

namespace {

constexpr std::size_t most_workspace_bytes = std::size_t{32} << 20;

/// The family of cuBLASLt's kernels for compute capabilities 9.x to 11.x.
constexpr std::int32_t newest_family = 66;

/// Some of cuBLASLt's kernels round a 16-bit product before they add to it, and nothing says which. Refusing
/// all suspects sends the call through fp32. Only the newest family is known not to. On other GPUs large
/// calls keep the suspects, for speed.
bool must_add_in_fp32(const BlasCall& matmul, const Device& device) {
    constexpr std::int64_t large = 1 << 20;
    if (matmul.d.dtype() == DType::f32 || (!matmul.addend && !matmul.bias)) {
        return false;
    }
    const int major = gpu_attribute(cudaDevAttrComputeCapabilityMajor, device);
    return (major >= 9 && major <= 11) || matmul.d.element_count() < large;
}

/// With a share of the SMs under MPS, cuBLAS 13.1's kernels in clusters of more than two blocks can leave the
/// last tiles of a result unwritten, and report nothing. Before CUDA 12.3 there is no asking about MPS.
bool needs_small_clusters([[maybe_unused]] const Device& device) {
#if CUDART_VERSION >= 12030
    return driver_version() < 12030 || gpu_attribute(cudaDevAttrMpsEnabled, device) != 0;
#else
    return true;
#endif
}

/// 0 stands for all. A budget that was written for a larger GPU must not pass this one's count.
std::int32_t sm_target(const GemmPolicy& policy, const Device& device) {
    return policy.max_sms == 0
               ? 0
               : std::min(policy.max_sms, gpu_attribute(cudaDevAttrMultiProcessorCount, device));
}

constexpr std::array<std::uint16_t, 3> small_clusters{
    CUBLASLT_CLUSTER_SHAPE_2x1x1, CUBLASLT_CLUSTER_SHAPE_1x2x1, CUBLASLT_CLUSTER_SHAPE_1x1x1};

template <class Value>
Value setting_of(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute,
                 const Device& device) {
    Value value = 0;
    check_cublas(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, sizeof(value), nullptr),
                 "cublasLtMatmulAlgoConfigGetAttribute", device);
    return value;
}

cudaDataType_t cuda_type(DType dtype) {
    if (is_fp8(dtype)) {
        return dtype == DType::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
    }
    if (dtype == DType::bf16) {
        return CUDA_R_16BF;
    }
    return dtype == DType::f16 ? CUDA_R_16F : CUDA_R_32F;
}

/// Every operand has a layout.
BlasLayout layout_of(const TensorView& matrix) {
    return blas_layout(matrix).value_or(BlasLayout{});
}

}  // namespace

void check_cublas(cublasStatus_t status, const char* call, const Device& device) {
    if (status != CUBLAS_STATUS_SUCCESS) {
        Check(call, device).fail<DeviceError>("{} on {}", cublasLtGetStatusName(status), device.location());
    }
}

template <class Value>
void LtCall::set(cublasLtMatmulDescAttributes_t attribute, const Value& value) {
    check_cublas(cublasLtMatmulDescSetAttribute(&operation_, attribute, static_cast<const void*>(&value),
                                                sizeof(Value)),
                 "cublasLtMatmulDescSetAttribute", stream_.device());
}

void LtCall::describe(cublasLtMatrixLayoutOpaque_t& layout, const TensorView& matrix) {
    const auto [row_major, leading] = layout_of(matrix);
    const auto dense = static_cast<std::uint64_t>(matrix.size(row_major ? 1 : 0));
    const auto strided = static_cast<std::uint64_t>(matrix.size(row_major ? 0 : 1));
    check_cublas(cublasLtMatrixLayoutInit(&layout, cuda_type(matrix.dtype()), dense, strided, leading),
                 "cublasLtMatrixLayoutInit", stream_.device());
}

LtCall::LtCall(cublasLtHandle_t handle, const BlasCall& matmul, const LtActivation& activation,
               Stream& stream)
    : handle_(handle),
      matmul_(matmul),
      stream_(stream),
      must_add_in_fp32_(must_add_in_fp32(matmul, stream.device())),
      activates_(activation.epilogue != CUBLASLT_EPILOGUE_DEFAULT) {
    const bool tf32 = matmul.policy.allow_tf32 && matmul.a.values.dtype() == DType::f32;
    check_cublas(cublasLtMatmulDescInit(&operation_, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                                        CUDA_R_32F),
                 "cublasLtMatmulDescInit", stream.device());
    set(CUBLASLT_MATMUL_DESC_TRANSA, is_row_major(matmul.b.values) ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, is_row_major(matmul.a.values) ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, sm_target(matmul.policy, stream.device()));
    if (matmul.a.scale) {
        set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, matmul.b.scale.data());
        set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, matmul.a.scale.data());
        // Fast accumulation never moves the tensor cores' short sums into fp32, so its error grows with k.
        set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{0});
    }
#if CUBLAS_VERSION >= 120900
    if (matmul.scale_mode == ScaleMode::vectors) {
        set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
        set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    } else if (matmul.scale_mode == ScaleMode::blocks) {
        set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
        set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    }
#endif

    // The epilogues with a bias are those without it plus the bias flag; "default" is a flag of its own.
    std::uint32_t epilogue = activation.epilogue;
    if (matmul.bias) {
        epilogue = (epilogue == CUBLASLT_EPILOGUE_DEFAULT ? 0 : epilogue) | CUBLASLT_EPILOGUE_BIAS;
        set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, matmul.bias.data());
        set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, cuda_type(matmul.bias.dtype()));
    }
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    if (activation.pre_activation) {
        set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, activation.pre_activation.data());
        set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, layout_of(activation.pre_activation).leading);
    }
    describe(a_, matmul.a.values);
    describe(b_, matmul.b.values);
    describe(addend_, addend());
    describe(d_, matmul.d);
}

bool LtCall::is_trusted(const cublasLtMatmulAlgo_t& algorithm) const {
    const auto setting = [&](cublasLtMatmulAlgoConfigAttributes_t attribute) {
        return setting_of<std::int32_t>(algorithm, attribute, stream_.device());
    };
    const auto is_short = [](const TensorView& matrix) {
        return layout_of(matrix).leading * size_of(matrix.dtype()) <= INT32_MAX;
    };
    if (setting(CUBLASLT_ALGO_CONFIG_ID) != newest_family) {
        return !must_add_in_fp32_;
    }
    // This family rounds first when it adds in place, and when it splits k under an activation.
    if (must_add_in_fp32_ &&
        (adds_in_place(matmul_) || (activates_ && setting(CUBLASLT_ALGO_CONFIG_SPLITK_NUM) > 1))) {
        return false;
    }
    // Before CUDA 13.2, this family is wrong once a leading dimension passes 2^31 bytes.
    return is_short(matmul_.a.values) && is_short(matmul_.b.values) && is_short(addend()) &&
           is_short(matmul_.d);
}

std::vector<LtAlgorithm> LtCall::suggest(int count, bool with_workspace) {
    cublasLtMatmulPreferenceOpaque_t preference{};
    check_cublas(cublasLtMatmulPreferenceInit(&preference), "cublasLtMatmulPreferenceInit", stream_.device());
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
        check_cublas(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
                     "cublasLtMatmulPreferenceSetAttribute", stream_.device());
    };
    const auto alignment = [](const TensorView& matrix) {
        return static_cast<std::uint32_t>(pointer_alignment(matrix));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
           std::uint64_t{with_workspace ? most_workspace_bytes : 0});
    // The other ways to split k keep partial sums in the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(matmul_.b.values));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(matmul_.a.values));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(addend()));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(matmul_.d));

    const bool shrinks = needs_small_clusters(stream_.device());
    const int asked = shrinks ? 4 * count : count;
    std::vector<cublasLtMatmulHeuristicResult_t> results(static_cast<std::size_t>(asked));
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_, &operation_, &b_, &a_, &addend_, &d_, &preference, asked, results.data(), &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) {
        return {};
    }
    check_cublas(status, "cublasLtMatmulAlgoGetHeuristic", stream_.device());
    results.resize(static_cast<std::size_t>(found));

    std::vector<LtAlgorithm> algorithms;
    for (const cublasLtMatmulHeuristicResult_t& result : results) {
        if (result.state != CUBLAS_STATUS_SUCCESS || !is_trusted(result.algo) ||
            std::ssize(algorithms) == count) {
            continue;
        }
        const LtAlgorithm suggested{result.algo, result.workspaceSize};
        if (const std::optional<LtAlgorithm> usable = shrinks ? in_small_clusters(suggested) : suggested) {
            algorithms.push_back(*usable);
        }
    }
    return algorithms;
}

std::optional<LtAlgorithm> LtCall::in_small_clusters(LtAlgorithm chosen) {
    const auto shape =
        setting_of<std::uint16_t>(chosen.algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, stream_.device());
    if (shape == CUBLASLT_CLUSTER_SHAPE_AUTO ||
        std::ranges::find(small_clusters, shape) != small_clusters.end()) {
        return chosen;
    }
    for (const std::uint16_t smaller : small_clusters) {
        check_cublas(cublasLtMatmulAlgoConfigSetAttribute(
                         &chosen.algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, &smaller, sizeof(smaller)),
                     "cublasLtMatmulAlgoConfigSetAttribute", stream_.device());
        if (const std::optional<LtAlgorithm> adopted = adopt(chosen)) {
            return adopted;
        }
    }
    return std::nullopt;
}

std::optional<LtAlgorithm> LtCall::adopt(const LtAlgorithm& chosen) {
    cublasLtMatmulHeuristicResult_t result{};
    const cublasStatus_t status =
        cublasLtMatmulAlgoCheck(handle_, &operation_, &b_, &a_, &addend_, &d_, &chosen.algorithm, &result);
    if (status != CUBLAS_STATUS_SUCCESS || result.workspaceSize > most_workspace_bytes ||
        !is_trusted(chosen.algorithm)) {
        return std::nullopt;
    }
    return LtAlgorithm{chosen.algorithm, std::max(result.workspaceSize, chosen.workspace_bytes)};
}

cublasStatus_t LtCall::launch(const LtAlgorithm& chosen) {
    const float alpha = 1;
    const float beta = matmul_.addend ? 1 : 0;
    const Buffer workspace(static_cast<std::int64_t>(chosen.workspace_bytes), stream_);
    return cublasLtMatmul(handle_, &operation_, &alpha, matmul_.b.values.data(), &b_, matmul_.a.values.data(),
                          &a_, &beta, addend().data(), &addend_, matmul_.d.data(), &d_, &chosen.algorithm,
                          workspace.data(), chosen.workspace_bytes, cuda_handle(stream_));
}

}  // namespace weft::detail

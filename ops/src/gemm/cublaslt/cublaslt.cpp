#include "gemm/cublaslt/cublaslt.hpp"

#include <vector>

#include <weft/error.hpp>

#include "check.hpp"
#include "cuda/cuda_support.hpp"
#include "gemm/autotuning.hpp"

namespace weft::detail {

namespace {

constexpr int algorithms_to_time = 8;

PlanKey key_of(const BlasCall& matmul, const LtActivation& activation, PlanKey::Sizes sizes) {
    PlanKey key(sizes);
    GemmPolicy policy = matmul.policy;
    policy.path = {};  // All paths share what has been learnt about a call.
    key.add(policy);
    key.add(activation.epilogue);
    key.add(matmul.scale_mode);
    key.add(adds_in_place(matmul));
    for (const TensorView* view :
         {&matmul.a.values, &matmul.b.values, &matmul.d, &matmul.addend, &matmul.bias, &matmul.a.scale,
          &matmul.b.scale, &activation.pre_activation}) {
        key.add(*view);
    }
    return key;
}

/// If there is no room for the algorithm's workspace, takes one that needs none.
cublasStatus_t launch_within_memory(LtCall& call, const LtAlgorithm& chosen) {
    try {
        return call.launch(chosen);
    } catch (const OutOfMemory&) {
        for (const LtAlgorithm& frugal : call.suggest(algorithms_to_time, /*with_workspace=*/false)) {
            if (frugal.workspace_bytes == 0) {
                return call.launch(frugal);
            }
        }
        throw;
    }
}

}  // namespace

CublasLt::CublasLt(const Device& device) : failure_(device.backend().failure()) {
    const CurrentGpu current(device);
    const OutsideCapture outside;
    check_cublas(cublasLtCreate(&handle_), "cublasLtCreate", device);
}

CublasLt::~CublasLt() {
    if (!failure_->is_set()) {  // Destroying the handle would wait for work that is stuck.
        cublasLtDestroy(handle_);
    }
}

bool CublasLt::run(const BlasCall& matmul, const LtActivation& activation, Stream& stream) {
    const CurrentGpu current(stream.device());
    LtCall call(handle_, matmul, activation, stream);
    const Choice algorithm = choose(call, matmul, activation, stream);
    if (!algorithm) {
        return false;
    }
    const cublasStatus_t status = launch_within_memory(call, *algorithm);
    Check("gemm", stream.device())
        .that<DeviceError>(status == CUBLAS_STATUS_SUCCESS || status == CUBLAS_STATUS_NOT_SUPPORTED,
                           "cublasLtMatmul returned {} for {} times {} into {}, with bias {} and epilogue {}",
                           cublasLtGetStatusName(status), matmul.a.values, matmul.b.values, matmul.d,
                           matmul.bias, static_cast<int>(activation.epilogue));
    return status == CUBLAS_STATUS_SUCCESS;
}

CublasLt::Choice CublasLt::choose(LtCall& call, const BlasCall& matmul, const LtActivation& activation,
                                  Stream& stream) {
    const PlanKey exact = key_of(matmul, activation, PlanKey::Sizes::exact);
    if (const std::optional<Choice> known = by_exact_shape_.find(exact); known && !matmul.tunes) {
        return *known;
    }
    const PlanKey approximate = key_of(matmul, activation, PlanKey::Sizes::approximate);
    Choice choice = tuned_.find(approximate).value_or(Choice{});
    if (!choice && matmul.tunes) {
        choice = tune(call, matmul, activation, stream);
        tuned_.insert(approximate, choice);
    }
    choice = choice ? call.adopt(*choice) : choice;
    if (!choice) {
        const std::vector<LtAlgorithm> suggested = call.suggest(algorithms_to_time);
        choice = suggested.empty() ? Choice{} : suggested.front();
    }
    by_exact_shape_.insert(exact, choice);
    return choice;
}

CublasLt::Choice CublasLt::tune(LtCall& call, const BlasCall& matmul, const LtActivation& activation,
                                Stream& stream) {
    std::vector<LtAlgorithm> algorithms = call.suggest(algorithms_to_time);
    // The first launch loads the kernel, and shows whether the suggestion holds.
    std::erase_if(algorithms,
                  [&](const auto& algorithm) { return call.launch(algorithm) != CUBLAS_STATUS_SUCCESS; });
    if (algorithms.empty()) {
        return {};
    }
    std::vector<BlasCall> chain{matmul};
    chain.resize(chain_length(matmul.a.size(0), {&chain.front().b.values}), matmul);
    std::vector<Buffer> memory;
    for (std::size_t launch = 1; launch < chain.size(); ++launch) {
        renew_weights({&chain[launch].b.values}, memory, stream);
    }
    return algorithms[fastest(
        algorithms.size(), chain.size(), /*head_start=*/0, stream, [&](std::size_t i, std::size_t launch) {
            check_cublas(LtCall(handle_, chain[launch], activation, stream).launch(algorithms[i]),
                         "cublasLtMatmul", stream.device());
        })];
}

}  // namespace weft::detail

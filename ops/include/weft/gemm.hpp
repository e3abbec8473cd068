#pragma once

// A matrix product on one device, with a fused epilogue. docs/gemm.md has examples.
//
// An epilogue says what becomes of the product p = a b, which is [m, n]. Its tensors are optional unless
// marked. Vectors may have any compute type (f32, f16 or bf16). A prime, as in dy', is a transpose.

#include <cstdint>
#include <string>
#include <variant>

#include <weft/activation.hpp>
#include <weft/row_schedule.hpp>
#include <weft/stream.hpp>
#include <weft/tensor.hpp>

namespace weft {

/// d = p + bias + residual, summed in fp32.
struct LinearEpilogue {
    TensorView bias{};      ///< [n]
    TensorView residual{};  ///< [m, n], in any compute type. May be the same view as d.
    /// Output [m]: the sum of each row of a. With a = dy', that is the bias gradient beside the weight
    /// gradient. Its bits do not depend on the plan. `accumulate` applies to it as to d.
    TensorView a_row_sums{};
};

/// z = p + bias, and d = f(z). When gated, g = a gate_b + gate_bias and d = f(g) * z.
/// The matrices have the type of a, and z and g may be rounded to it before f.
struct ActivationEpilogue {
    Activation activation = Activation::gelu_tanh;  ///< f.
    TensorView bias{};                              ///< [n]
    TensorView pre_activation{};                    ///< Output [m, n]: z.
    TensorView gate_b{};                            ///< [k, n]. Required when gated.
    TensorView gate_bias{};                         ///< [n]
    TensorView gate_pre_activation{};               ///< Output [m, n]: g.
};

/// p is the gradient of an activation's output, and d becomes that of z: p * f'(z), or when gated p * f(g).
/// The matrices have the type of a. d may be the same view as z, and gate_gradient the same as g.
struct ActivationGradientEpilogue {
    Activation activation = Activation::gelu_tanh;  ///< f, as in forward.
    TensorView pre_activation{};                    ///< [m, n]: z. Required.
    TensorView gate_pre_activation{};               ///< [m, n]: g. Required when gated.
    TensorView gate_gradient{};                     ///< Output [m, n]: p * z * f'(g). Required when gated.
    TensorView activation_output{};                 ///< Output [m, n]: the activation's output, rebuilt.
    TensorView bias_gradient{};                     ///< Output [n]: the column sums of d.
    TensorView gate_bias_gradient{};                ///< Output [n]: the column sums of gate_gradient.
    bool accumulate_bias_gradients = false;         ///< Adds to those two instead of overwriting them.
};

/// The default, an empty LinearEpilogue, stores the product as it is.
using Epilogue = std::variant<LinearEpilogue, ActivationEpilogue, ActivationGradientEpilogue>;

/// How a GPU computes a GEMM. Forcing a path is for tests and benchmarks.
/// The CPU has one path and ignores it.
enum class GemmPath : std::uint8_t {
    automatic,          ///< The fastest of the paths below.
    cublaslt_unfused,   ///< cuBLASLt with at most a bias, then an element-wise kernel.
    cublaslt_epilogue,  ///< cuBLASLt's own activation epilogues where it has them, else as cublaslt_unfused.
    hopper,             ///< Weft's own kernel where it applies (see docs/gemm.md), else as cublaslt_unfused.
};

/// Choices that trade speed against repeatability or precision. Layers pass them on to all their GEMMs.
struct GemmPolicy {
    /// Autotuning: times the candidate kernels when a shape is first met, which waits on the host. Without
    /// it, the kernel follows from the shape alone, and results have the same bits from run to run.
    bool tune = true;
    bool allow_tf32 = false;  ///< Lets a GPU round f32 operands to 10 bits of mantissa.
    int max_sms = 0;  ///< Leaves the rest of a GPU to other work; 0 is all. For cuBLASLt it is a hint.
    GemmPath path = GemmPath::automatic;  ///< Leave it alone, except to compare kernels.
    /// Gives a row of the result the same bits whatever the other rows and the rest of this policy. A layer's
    /// forward then also has the same bits on 1 to 8 ranks, under any strategy. What cannot keep that promise
    /// throws InvalidArgument. docs/invariance.md has the rules.
    bool invariant = false;
};

/// All that gemm() takes besides its three matrices.
struct GemmOptions {
    Epilogue epilogue{};      ///< Bias, residual, activation or its gradient.
    bool accumulate = false;  ///< Adds to d instead of overwriting it. Only with a LinearEpilogue.
    /// Overlaps the GEMM with a Pipeline's communication: works through the rows of a and d in its order,
    /// each range once it is ready. Borrowed for the call.
    RowSchedule* schedule = nullptr;
    GemmPolicy policy{};  ///< Autotuning, TF32 and a limit on SMs.
    /// With FP8 operands, and only with them: one f32 each on the device, read in stream order. The product
    /// is (a_scale a) (b_scale b).
    TensorView a_scale{};
    TensorView b_scale{};  ///< As a_scale.
};

/// Queues d [m, n] = epilogue(a [m, k] b [k, n]), summed in fp32. Only autotuning waits on the host.
///
/// Any size may be 0, and any strides work: pass w.transposed() for a weight stored [out, in]. a and b share
/// a compute type; d has that type, or f32 with a LinearEpilogue. No output may overlap another tensor, but
/// for the cases that the epilogues name.
///
/// Or a and b each have an FP8 type and a scale (see quantize.hpp). Then d has any compute type, and the
/// epilogue is a LinearEpilogue without a_row_sums. docs/gemm.md says which layouts are fast, and how
/// precise.
void gemm(const TensorView& a, const TensorView& b, const TensorView& d, Stream& stream,
          const GemmOptions& options = {});

/// Names the kernel that gemm() takes for these arguments, autotuning as it would. Touches none of the
/// tensors.
std::string describe_gemm(const TensorView& a, const TensorView& b, const TensorView& d, Stream& stream,
                          const GemmOptions& options = {});

}  // namespace weft

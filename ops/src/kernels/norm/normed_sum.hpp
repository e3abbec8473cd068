#pragma once

#include <span>

#include <weft/gemm.hpp>

namespace weft::detail {

struct InputQuantization;
struct NormRef;

/// A validated norm of the rows of a matrix. False if there is none.
struct RowNorm {
    explicit operator bool() const { return static_cast<bool>(weight); }
    NormRef ref() const;

    TensorView weight{};
    TensorView bias{};
    TensorView normed{};  ///< A matrix.
    float epsilon = 0;
    bool centers = false;
    bool zero_centered = false;
    const InputQuantization* quantized = nullptr;  ///< Optional: of `normed`.
};

/// y = the terms in order, then the bias, then the residual, in fp32 and rounded once. If there is a norm,
/// the same kernel writes that of y, and y may then be absent unless there are several terms. It then has the
/// type of the one term. With a norm, the inputs have the type of its output, or f32 if y does. An output may
/// be the same view as any other.
void sum_with_addends(std::span<const TensorView> terms, const LinearEpilogue& addends, const TensorView& y,
                      const RowNorm& norm, Stream& stream);

/// Runs the norm's quantisation, if it has one, where another kernel than these has written `normed`.
void quantize_normed(const RowNorm& norm, Stream& stream);

/// Writes the norm of y, if there is one.
void apply_norm(const TensorView& y, const RowNorm& norm, Stream& stream);

}  // namespace weft::detail

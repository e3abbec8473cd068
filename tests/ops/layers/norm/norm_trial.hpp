#pragma once

// A norm's forward and backward on the world, checked against fp64.

#include <cstdint>
#include <optional>

#include <weft/linear.hpp>
#include <weft/mlp.hpp>
#include <weft/norm.hpp>

#include "reference/compare.hpp"

namespace weft::test {

/// What comes before the residual: x itself, all ranks' terms, or a layer.
enum class NormSource : std::uint8_t { x, terms, row, mlp };

struct NormCase {
    NormSource source = NormSource::x;
    std::int64_t rows = 11;  ///< Over all ranks.
    std::int64_t columns = 72;
    DType dtype = DType::bf16;
    NormKind kind = NormKind::rms;  ///< A LayerNorm has a bias, as does a layer before it.
    bool f32_parameters = false;
    bool residual = true;
    bool sequence_parallel = true;
    Overlap overlap = Overlap::off;
    bool accumulate = false;
    /// The sum is the residual, `normed` is x or the term where that may be, and d_sum is the residual
    /// gradient.
    bool in_place = false;
    Layout layout{};  ///< Of activations and the norm's parameters, on even ranks. Odd ones are contiguous.
    GemmPath path = GemmPath::automatic;
    bool zero_centered = false;
    bool f32_sum = false;       ///< And so its gradients. Backward then also rounds d_sum into d_x.
    bool f32_residual = false;  ///< Only with an f32 sum, like the next.
    bool f32_source = false;    ///< x itself, or the partial sums.
};

class NormTrial {
public:
    NormTrial(const NormCase& norm_case, Stream& stream);

    /// Gives the inputs and the gradients new values.
    void refill(std::uint64_t seed);
    /// Only queues work.
    void step();
    void check() const;

private:
    Matrix refill_source(std::uint64_t seed);
    Saved forward();
    bool has_bias() const { return case_.kind == NormKind::layer; }
    const GuardedTensor& sum() const;
    const GuardedTensor& normed() const;
    const GuardedTensor& d_sum() const { return case_.in_place ? d_residual_ : d_sum_; }
    const GuardedTensor& d_x() const { return case_.in_place && case_.f32_sum ? d_normed_ : d_x_; }

    NormCase case_;
    Stream& stream_;
    Range own_;
    Norm norm_;
    std::optional<RowParallelLinear> row_;
    std::optional<ParallelMlp> mlp_;
    GuardedTensor weight_, bias_, d_weight_, d_bias_;
    GuardedTensor x_, residual_, sum_, normed_, d_normed_, d_residual_, d_sum_, d_x_;

    struct Values {  // Of all ranks' rows.
        Matrix x, sum, weight, bias, d_normed, d_residual, old_gradient;
    } values_;
};

/// One step, checked.
void check_norm(const NormCase& norm_case);

}  // namespace weft::test

#include "gemm/invariant/sliced_plan.hpp"

#include <algorithm>
#include <array>

#include "gemm/prepared_gemm.hpp"
#include "kernels/support/chunks.hpp"
#include "sum.hpp"

namespace weft::detail {
namespace {

/// `k_axis` is that of the operand, which for block scales is the stored columns.
Operand narrowed_to(Operand operand, int k_axis, Range k) {
    if (!operand.blocks) {
        operand.values = k_axis == 1 ? operand.values.columns(k) : operand.values.rows(k);
        return operand;
    }
    const StoredColumns columns(operand.blocks->format, k);
    operand.values = columns.of_values(operand.values);
    operand.scale = columns.of_scales(operand.scale);
    operand.blocks->zero_points = columns.of_scales(operand.blocks->zero_points);
    return operand;
}

/// With `runs` false it only chooses the plans.
void sum_slices(const GemmProblem& problem, bool runs, Stream& stream) {
    const TensorView& d = problem.d.front().values;
    const LinearEpilogue& addends = *problem.epilogue<LinearEpilogue>();
    const Operand& a = problem.a.front();
    const DType working_type = a.blocks ? a.blocks->working_type : a.values.dtype();
    const DType dtype = problem.slices_in_f32 ? DType::f32 : working_type;
    const std::int64_t m = d.size(0);
    const std::int64_t chunk =
        rows_per_chunk(m, problem.k_slices * d.size(1) * size_of(dtype), most_slice_bytes);
    const Tensor scratch({problem.k_slices * chunk, d.size(1)}, dtype, stream);
    for (std::int64_t first = 0; first < m; first += chunk) {
        const Range rows{first, std::min(first + chunk, m)};
        std::array<TensorView, slice_count + 2> terms{};
        for (int slice = 0; slice < problem.k_slices; ++slice) {
            terms[slice] = scratch.rows({slice * chunk, slice * chunk + rows.size()});
            PreparedGemm product(slice_problem(a, problem.b.front(), rows, problem.k_slice(slice),
                                               terms[slice], problem.policy),
                                 stream);
            if (runs) {
                product.run(stream);
            }
        }
        if (runs) {
            terms[slice_count] = addends.bias.broadcast_to(terms[0].shape());
            terms[slice_count + 1] = addends.residual.rows(rows);
            sum_in_order(terms, d.rows(rows), stream);
        }
    }
}

class SlicedPlan final : public GemmPlan {
public:
    std::string_view name() const override { return "sliced"; }

    void run(const GemmProblem& problem, Stream& stream) const override {
        const TuningPause pause(stream.device());  // Communication may be in flight.
        sum_slices(problem, /*runs=*/true, stream);
    }
};

}  // namespace

TensorView StoredColumns::of_values(const TensorView& values) const {
    return values.columns(is_4_bit(format_.type) ? Range{k_.begin / 2, k_.end / 2} : k_);
}

TensorView StoredColumns::of_scales(const TensorView& scales) const {
    const std::int64_t block = format_.block_in;
    return block == 0 ? scales : scales.columns({ceil_div(k_.begin, block), ceil_div(k_.end, block)});
}

GemmProblem slice_problem(const Operand& a, const Operand& b, Range rows, Range k, const TensorView& term,
                          const GemmPolicy& policy) {
    if (k.empty()) {
        return {.a = term.columns({}), .b = term.rows({}), .d = Output{term}, .policy = policy};
    }
    Operand part = narrowed_to(a, 1, k);
    part.values = part.values.rows(rows);
    if (part.blocks) {
        part.scale = part.scale.rows(rows);
    }
    return {.a = part, .b = narrowed_to(b, 0, k), .d = Output{term}, .policy = policy};
}

SharedPlan sliced_plan(const GemmProblem& problem, Stream& stream) {
    sum_slices(problem, /*runs=*/false, stream);
    static const SharedPlan plan = std::make_shared<SlicedPlan>();
    return plan;
}

}  // namespace weft::detail

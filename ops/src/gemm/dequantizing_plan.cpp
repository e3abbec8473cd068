#include "gemm/dequantizing_plan.hpp"

#include <algorithm>
#include <functional>

#include "gemm/engine.hpp"
#include "gemm/prepared_gemm.hpp"
#include "gemm/problem_views.hpp"
#include "kernels/quantize/block_scale_kernels.hpp"

namespace weft::detail {
namespace {

/// Panels of a multiple of this many columns keep the alignment of every tensor.
constexpr std::int64_t panel_unit = 128;

/// Memory for dequantised operands, which lie one after another so that GEMMs on them can merge.
class Scratch {
public:
    /// With `fills` false it only hands out the views, for choosing plans.
    Scratch(std::int64_t elements, DType dtype, bool fills, Stream& stream)
        : memory_({elements}, dtype, stream), fills_(fills), stream_(stream) {}

    /// Some columns of an operand as a plain matrix.
    TensorView plain(const Operand& operand, Range columns) {
        if (!operand.blocks) {
            return operand.values.columns(columns);
        }
        const bool turned = operand.blocks->is_transposed;
        const Shape stored =
            turned ? Shape{columns.size(), operand.size(0)} : Shape{operand.size(0), columns.size()};
        const Range place{used_, used_ + stored.element_count()};
        used_ = place.end;
        const TensorView part = memory_.rows(place).reshaped(stored);
        if (fills_ && !place.empty()) {
            const QuantizedMatrix matrix(operand.blocks->format, operand.values, operand.scale,
                                         operand.blocks->zero_points);
            BlockScaleKernels::of(stream_.device())
                .dequantize(matrix, turned ? columns.begin : 0, turned ? 0 : columns.begin, part, stream_);
        }
        return turned ? part.transposed() : part;
    }

    /// Lets later views reuse the memory of earlier ones.
    void rewind() { used_ = 0; }

private:
    Tensor memory_;
    std::int64_t used_ = 0;
    bool fills_;
    Stream& stream_;
};

Output columns_of(Output output, Range columns) {
    output.values = output.values.columns(columns);
    for_each_epilogue_view(output.epilogue,
                           [&](ViewRole, TensorView& view) { view = view.columns(columns); });
    return output;
}

/// Calls `visit` with plain, simplified problems that together make up `problem`.
void for_each_panel(const GemmProblem& problem, bool fills, Stream& stream,
                    const std::function<void(const GemmProblem&)>& visit) {
    const Operand& first = problem.a.front();
    const DType dtype = first.blocks ? first.blocks->working_type : first.values.dtype();
    Scratch inputs(first.blocks ? problem.m() * problem.k() : 0, dtype, fills, stream);
    Grid<Operand> a = problem.a;
    for (Operand& tile : a) {
        tile = inputs.plain(tile, {0, tile.size(1)});
    }

    const std::int64_t depth = std::max<std::int64_t>(problem.k(), 1) * (problem.quantized_gate ? 2 : 1);
    const std::int64_t widest =
        std::max<std::int64_t>(most_dequantized_bytes(problem.m()) / size_of(dtype) / depth / panel_unit, 1) *
        panel_unit;
    Scratch weights(std::min(widest, problem.n()) * depth, dtype, fills, stream);
    for (std::size_t j = 0; j < problem.d.columns(); ++j) {
        const std::int64_t n = problem.b(0, j).size(1);
        // Equal panels, so that the last is no sliver.
        const std::int64_t panels = std::max<std::int64_t>(ceil_div(n, widest), 1);
        const std::int64_t width = ceil_div(ceil_div(n, panels), panel_unit) * panel_unit;
        for (std::int64_t index = 0; index < panels; ++index) {
            const Range columns{index * width, std::min((index + 1) * width, n)};
            GemmProblem panel{.a = a,
                              .d = columns_of(problem.d(0, j), columns),
                              .accumulate = problem.accumulate,
                              .policy = problem.policy};
            weights.rewind();
            for (std::size_t l = 0; l < problem.b.rows(); ++l) {
                panel.b.append(0, weights.plain(problem.b(l, j), columns));
            }
            if (problem.quantized_gate) {
                std::get<ActivationEpilogue>(panel.d.front().epilogue).gate_b =
                    weights.plain(*problem.quantized_gate, columns);
            }
            panel.simplify();
            visit(panel);
        }
    }
}

class DequantizingPlan final : public GemmPlan {
public:
    std::string_view name() const override { return "dequantizing"; }

    void prepare(const GemmProblem& problem, Stream& stream) const override {
        for_each_panel(problem, /*fills=*/false, stream, [&](const GemmProblem& panel) {
            GemmEngine::of(stream.device()).plan(panel, stream);
        });
    }

    void run(const GemmProblem& problem, Stream& stream) const override {
        const TuningPause pause(stream.device());  // Communication may be in flight.
        for_each_panel(problem, /*fills=*/true, stream, [&](const GemmProblem& panel) {
            GemmEngine::of(stream.device()).plan(panel, stream)->run(panel, stream);
        });
    }
};

}  // namespace

const SharedPlan& dequantizing_plan() {
    static const SharedPlan plan = std::make_shared<DequantizingPlan>();
    return plan;
}

}  // namespace weft::detail

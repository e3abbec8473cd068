#include "gemm/invariant/padded_plan.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include <weft/copy.hpp>
#include <weft/fill.hpp>

#include "check.hpp"
#include "gemm/engine.hpp"
#include "gemm/prepared_gemm.hpp"
#include "gemm/problem_views.hpp"
#include "kernels/support/chunks.hpp"
#include "kernels/support/packed_rows.hpp"

namespace weft::detail {
namespace {

/// Rows of a multiple of this many elements are whole units of 16 bytes.
constexpr std::int64_t padding_unit = 8;

std::int64_t padded_size(std::int64_t size) {
    return ceil_div(size, padding_unit) * padding_unit;
}

/// Some rows and columns of one tile of d, as a problem of its own.
GemmProblem block_of(const GemmProblem& problem, TileIndex at, Range rows, Range columns) {
    GemmProblem block{
        .d = problem.d(at.row, at.column), .accumulate = problem.accumulate, .policy = problem.policy};
    for (std::size_t l = 0; l < problem.b.rows(); ++l) {
        block.a.append(1, problem.a(at.row, l));
        block.b.append(0, problem.b(l, at.column));
    }
    for_each_view(block, [&](ViewRole role, TileIndex, TensorView& view) {
        if (role.extent == Extent::m_by_k || role.extent == Extent::m_by_n) {
            view = view.rows(rows);
        }
        if (role.extent != Extent::m_by_k) {
            view = view.columns(columns);
        }
    });
    return block;
}

/// A problem with n padded, whose matrices all have aligned rows that run along k, or else along n.
class PaddedProblem {
public:
    /// With `runs` false it copies nothing, and is only for choosing a plan.
    PaddedProblem(GemmProblem original, bool runs, Stream& stream)
        : problem_(std::move(original)), runs_(runs), stream_(stream) {
        const std::int64_t n = padded_size(problem_.n());
        for_each_view(problem_, [&](ViewRole role, TileIndex, TensorView& view) {
            if (!view) {
                return;
            }
            if (role.extent == Extent::m_by_k) {
                view = aligned(view, view.shape(), true);
            } else if (role.extent == Extent::k_by_n) {
                view = aligned(view.transposed(), {n, view.size(0)}, true).transposed();
            } else if (role.extent == Extent::n) {
                view = view.size(0) == n ? view : aligned(view.as_matrix(), {1, n}, true).reshaped({n});
            } else {
                const TensorView given = view;
                view = aligned(given, {given.size(0), n}, !role.is_output || problem_.accumulate);
                if (role.is_output && view.data() != given.data()) {
                    results_.emplace_back(view.columns({0, given.size(1)}), given);
                }
            }
        });
    }

    const GemmProblem& problem() const { return problem_; }

    void copy_results() const {
        for (const auto& [result, destination] : results_) {
            copy(result, destination, stream_);
        }
    }

private:
    /// The matrix itself if it will do. Otherwise one of `shape`, with zeros around its values if `is_read`.
    TensorView aligned(const TensorView& matrix, const Shape& shape, bool is_read) {
        if (matrix.shape() == shape && matrix.stride(1) == 1 && matrix.stride(0) >= shape[1] &&
            has_packed_rows(matrix)) {
            return matrix;
        }
        const Tensor& memory =
            copies_.emplace_back(Shape{shape[0], padded_size(shape[1])}, matrix.dtype(), stream_);
        if (runs_ && is_read) {
            if (matrix.shape() != shape) {
                fill(memory, 0, stream_);
            }
            copy(matrix, memory.rows({0, matrix.size(0)}).columns({0, matrix.size(1)}), stream_);
        }
        return memory.columns({0, shape[1]});
    }

    GemmProblem problem_;
    bool runs_;
    Stream& stream_;
    std::vector<Tensor> copies_;
    std::vector<std::pair<TensorView, TensorView>> results_;
};

void run_block(GemmProblem block, bool runs, Stream& stream) {
    const PaddedProblem padded(std::move(block), runs, stream);
    const GemmProblem& problem = padded.problem();
    const SharedPlan plan = GemmEngine::of(stream.device()).direct_plan(problem, stream);
    Check("gemm", stream.device())
        .that(plan != nullptr, "policy.invariant is set, but no kernel with a fixed order takes {} times {}",
              problem.a.front().values, problem.b.front().values);
    if (runs) {
        plan->run(problem, stream);
        padded.copy_results();
    }
}

void run_blocks(const GemmProblem& problem, bool runs, Stream& stream) {
    constexpr std::int64_t most_outputs = 3;  // An activation's, with both its inputs.
    for_each_tile(problem.d, [&](TileIndex at, const Output& tile) {
        const std::int64_t m = tile.values.size(0);
        const std::int64_t n = tile.values.size(1);
        const std::int64_t row_bytes =
            problem.k() * size_of(problem.operand_type()) + most_outputs * n * size_of(tile.values.dtype());
        const std::int64_t chunk = rows_per_chunk(m, row_bytes, most_slice_bytes);
        // The last few columns go apart, so that the rest of an aligned weight needs no copy.
        const std::int64_t whole = n / padding_unit * padding_unit;
        for (std::int64_t first = 0; first < m; first += chunk) {
            for (const Range columns : {Range{0, whole}, Range{whole, n}}) {
                if (!columns.empty()) {
                    run_block(block_of(problem, at, {first, std::min(first + chunk, m)}, columns), runs,
                              stream);
                }
            }
        }
    });
}

class PaddedPlan final : public GemmPlan {
public:
    std::string_view name() const override { return "padded"; }

    void run(const GemmProblem& problem, Stream& stream) const override {
        const TuningPause pause(stream.device());  // Communication may be in flight.
        run_blocks(problem, /*runs=*/true, stream);
    }
};

}  // namespace

SharedPlan padded_plan(const GemmProblem& problem, Stream& stream) {
    run_blocks(problem, /*runs=*/false, stream);
    static const SharedPlan plan = std::make_shared<PaddedPlan>();
    return plan;
}

}  // namespace weft::detail

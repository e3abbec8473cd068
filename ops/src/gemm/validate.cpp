#include "gemm/validate.hpp"

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "gemm/engine.hpp"
#include "gemm/problem_views.hpp"

namespace weft::detail {

namespace {

/// "a" when there is one tile, else "a[1][0]".
std::string tile_name(const char* name, TileIndex at, bool tiled) {
    return tiled ? fmt::format("{}[{}][{}]", name, at.row, at.column) : name;
}

bool is_tiled(const GemmProblem& problem) {
    return problem.a.size() > 1 || problem.b.size() > 1;
}

void validate_gate(const Check& check, Activation activation, std::string_view name, const TensorView& view,
                   bool required) {
    validate_activation(check, activation);
    check.that(is_gated(activation) || !view, "{} is given, but {} is not gated", name,
               to_string(activation));
    check.that(!is_gated(activation) || !required || view, "{} is missing, and {} is gated", name,
               to_string(activation));
}

void validate_epilogue(const Check& check, const GemmProblem& problem, const Epilogue& epilogue, bool tiled) {
    const auto* linear = std::get_if<LinearEpilogue>(&epilogue);
    const bool is_gradient = linear != nullptr ? static_cast<bool>(linear->a_row_sums)
                                               : std::holds_alternative<ActivationGradientEpilogue>(epilogue);
    check.that(!problem.policy.invariant || !is_gradient,
               "policy.invariant is set, but gradients are outside it: it takes neither a_row_sums nor an "
               "ActivationGradientEpilogue");
    check.that(!is_fp8(problem.operand_type()) || (linear != nullptr && !linear->a_row_sums),
               "FP8 operands need a LinearEpilogue without a_row_sums");
    if (linear != nullptr) {
        check.that(!linear->a_row_sums || problem.b.rows() == 1, "a_row_sums needs a single tile along k");
        return;
    }
    check.that(!tiled, "an activation epilogue needs a single tile");
    check.that(!problem.accumulate, "accumulate needs a LinearEpilogue");
    if (const auto* forward = std::get_if<ActivationEpilogue>(&epilogue)) {
        validate_gate(check, forward->activation, "gate_b", forward->gate_b, true);
        validate_gate(check, forward->activation, "gate_bias", forward->gate_bias, false);
        validate_gate(check, forward->activation, "gate_pre_activation", forward->gate_pre_activation, false);
    } else if (const auto* backward = std::get_if<ActivationGradientEpilogue>(&epilogue)) {
        check.input("pre_activation", backward->pre_activation);
        validate_gate(check, backward->activation, "gate_pre_activation", backward->gate_pre_activation,
                      true);
        validate_gate(check, backward->activation, "gate_gradient", backward->gate_gradient, true);
        validate_gate(check, backward->activation, "gate_bias_gradient", backward->gate_bias_gradient, false);
    }
}

void validate_scales(const Check& check, const GemmProblem& problem) {
    const Operand& a = problem.a.front();
    const bool has_fp8 = is_fp8(a.values.dtype());
    for (const Operand& b : problem.b) {
        check.that(has_fp8 == is_fp8(b.values.dtype()),
                   "a is {} and b is {}, but both or neither must be FP8", a.values, b.values);
    }
    check.that(!has_fp8 || problem.a.size() == 1, "FP8 operands need a single tile of a");
    validate_scale(check, "a_scale", a.scale, a.values);
    for (const Operand& b : problem.b) {
        validate_scale(check, "b_scale", b.scale, b.values);
    }
}

Shape expected_shape(const GemmProblem& problem, Extent extent, TileIndex at) {
    const auto m = [&] { return problem.a(at.row, 0).size(0); };
    const auto n = [&] { return problem.b(0, at.column).size(1); };
    switch (extent) {
        case Extent::m_by_k:
            return problem.a(at.row, at.column).values.shape();
        case Extent::k_by_n:
            return problem.b(at.row, at.column).values.shape();
        case Extent::m_by_n:
            return {m(), n()};
        case Extent::m:
            return {m()};
        default:
            return {n()};
    }
}

struct NamedView {
    std::string name;
    ViewRole role;
    const TensorView* view;
};

void validate_type(const Check& check, const GemmProblem& problem, const NamedView& tensor) {
    const DType operands = problem.operand_type();
    if (is_fp8(operands)) {  // validate_scales() has seen a and b, and the rest may differ in type.
        if (tensor.role.extent != Extent::m_by_k && tensor.role.extent != Extent::k_by_n) {
            check.compute_type(tensor.name, *tensor.view);
        }
        return;
    }
    check.compute_type(tensor.name, *tensor.view);
    const bool is_linear = problem.epilogue<LinearEpilogue>() != nullptr;
    const DType dtype = tensor.view->dtype();
    if (is_linear && tensor.role.extent == Extent::m_by_n) {
        check.that(!tensor.role.is_output || dtype == operands || dtype == DType::f32,
                   "{} has type {}, but must be f32 or the operands' {}", tensor.name, dtype, operands);
    } else if (tensor.view->axes() == 2) {
        check.dtype(tensor.name, *tensor.view, operands);
    }
}

/// The pairs that gemm.hpp lets share a view.
bool may_be_in_place(const NamedView& output, const NamedView& input) {
    const std::string_view written = output.role.name;
    const std::string_view read = input.role.name;
    const bool allowed = written == "d" ? read == "residual" || read == "pre_activation"
                                        : written == "gate_gradient" && read == "gate_pre_activation";
    return allowed && !input.role.is_output && same_view(*output.view, *input.view);
}

}  // namespace

template <class Tile>
void validate_grid(const Check& check, const char* name, const Grid<Tile>& grid) {
    check.that(!grid.empty(), "the grid of {} is empty", name);
    for_each_tile(grid, [&](TileIndex at, const Tile& whole) {
        const TensorView& tile = whole.values;
        const std::string label = tile_name(name, at, grid.size() > 1);
        check.input(label, tile);
        check.that(tile.axes() == 2, "{} has shape {}, but must be a matrix", label, tile.shape());
        const std::int64_t rows = grid(at.row, 0).values.size(0);
        const std::int64_t columns = grid(0, at.column).values.size(1);
        check.that(tile.size(0) == rows, "{} has {} rows, but {}[{}][0] has {}", label, tile.size(0), name,
                   at.row, rows);
        check.that(tile.size(1) == columns, "{} has {} columns, but {}[0][{}] has {}", label, tile.size(1),
                   name, at.column, columns);
    });
}

template void validate_grid(const Check&, const char*, const Grid<Operand>&);

void validate_shapes(const Check& check, const GemmProblem& problem, const char* output_name) {
    const Grid<Operand>& a = problem.a;
    const Grid<Operand>& b = problem.b;
    const Grid<Output>& d = problem.d;
    validate_grid(check, "a", a);
    validate_grid(check, "b", b);
    validate_grid(check, output_name, d);
    const bool tiled = is_tiled(problem);
    check.that(a.columns() == b.rows(), "the grid of a has {} columns, but the grid of b has {} rows",
               a.columns(), b.rows());
    for (std::size_t l = 0; l < b.rows(); ++l) {
        if (a(0, l).size(1) != b(l, 0).size(0)) {
            check.fail("the inner sizes differ: {} has {} columns, but {} has {} rows",
                       tile_name("a", {0, l}, tiled), a(0, l).size(1), tile_name("b", {l, 0}, tiled),
                       b(l, 0).size(0));
        }
    }
    check.that(d.rows() == a.rows() && d.columns() == b.columns(),
               "the grid of {} is {} x {}, but must be {} x {}", output_name, d.rows(), d.columns(), a.rows(),
               b.columns());
    for_each_tile(d, [&](TileIndex at, const Output& tile) {
        check.shape(tile_name(output_name, at, tiled), tile.values,
                    expected_shape(problem, Extent::m_by_n, at));
    });
}

void validate_schedule(const Check& check, const RowSchedule& schedule, std::int64_t rows) {
    std::vector<Range> ranges(schedule.steps().begin(), schedule.steps().end());
    std::erase_if(ranges, [](Range range) { return range.empty(); });
    std::sort(ranges.begin(), ranges.end(), [](Range left, Range right) { return left.begin < right.begin; });
    std::int64_t covered = 0;
    for (const Range range : ranges) {
        check.that(range.begin == covered && range.size() > 0,
                   "the schedule must cover each row once, but has {} after row {}", range, covered);
        covered = range.end;
    }
    check.that(covered == rows, "the schedule covers {} rows, but a has {}", covered, rows);
}

void validate_scale(const Check& check, std::string_view name, const TensorView& scale,
                    const TensorView& operand) {
    if (!is_fp8(operand.dtype())) {
        check.that(!scale, "{} is given, but its operand {} is not FP8", name, operand);
        return;
    }
    check.that(static_cast<bool>(scale), "{} is missing, and its operand {} is FP8", name, operand);
    check.scalar(name, scale);
}

void validate_invariance(const Check& check, const GemmPolicy& policy, DType operands, const Device& device) {
    if (policy.invariant) {
        GemmEngine::of(device).check_invariant(check, operands);
    }
}

void validate(const Check& check, const GemmProblem& problem, const char* output_name) {
    validate_shapes(check, problem, output_name);
    validate_scales(check, problem);
    validate_policy(check, problem.policy);
    const bool tiled = is_tiled(problem);
    for (const Output& tile : problem.d) {
        validate_epilogue(check, problem, tile.epilogue, tiled);
    }

    std::vector<NamedView> tensors;
    for_each_view(problem, [&](ViewRole role, TileIndex at, const TensorView& view) {
        if (view) {
            const char* name = std::string_view(role.name) == "d" ? output_name : role.name;
            const NamedView& tensor =
                tensors.emplace_back(NamedView{tile_name(name, at, tiled), role, &view});
            role.is_output ? check.output(tensor.name, view) : check.input(tensor.name, view);
            if (role.extent != Extent::one) {
                check.shape(tensor.name, view, expected_shape(problem, role.extent, at));
            }
            validate_type(check, problem, tensor);
        }
    });
    for (const NamedView& output : tensors) {
        for (const NamedView& other : tensors) {
            if (output.role.is_output && &output != &other && !may_be_in_place(output, other)) {
                check.apart(output.name, *output.view, other.name, *other.view);
            }
        }
    }
}

}  // namespace weft::detail

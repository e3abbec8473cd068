#include "gemm/validate.hpp"

#include <string>
#include <string_view>
#include <vector>

#include "gemm/problem_views.hpp"

namespace weft::detail {

namespace {

/// "a" when there is one tile, else "a[1][0]".
std::string tile_name(const char* name, TileIndex at, bool tiled) {
    return tiled ? fmt::format("{}[{}][{}]", name, at.row, at.column) : name;
}

bool has_several_tiles(const TileGrid& grid) {
    return grid.size() > 1 || grid.front().size() > 1;
}

bool is_tiled(const GemmProblem& problem) {
    return has_several_tiles(problem.a) || has_several_tiles(problem.b);
}

void validate_gate(const Check& check, Activation activation, std::string_view name, const TensorView& view,
                   bool required) {
    check.that(to_string(activation) != "unknown", "{} is not an Activation", static_cast<int>(activation));
    check.that(is_gated(activation) || !view, "{} is given, but {} is not gated", name,
               to_string(activation));
    check.that(!is_gated(activation) || !required || view, "{} is missing, and {} is gated", name,
               to_string(activation));
}

void validate_epilogue(const Check& check, const GemmProblem& problem, const Epilogue& epilogue, bool tiled) {
    const auto* linear = std::get_if<LinearEpilogue>(&epilogue);
    check.that(!is_fp8(problem.a[0][0].dtype()) || (linear != nullptr && !linear->a_row_sums),
               "FP8 operands need a LinearEpilogue without a_row_sums");
    if (linear != nullptr) {
        check.that(!linear->a_row_sums || problem.b.size() == 1, "a_row_sums needs a single tile along k");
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
    const TensorView& a = problem.a[0][0];
    const std::vector<TensorView>& bs = problem.b[0];
    for (const TensorView& b : bs) {
        check.that(is_fp8(a.dtype()) == is_fp8(b.dtype()),
                   "a is {} and b is {}, but both or neither must be FP8", a, b);
    }
    check.that(!is_fp8(a.dtype()) || !has_several_tiles(problem.a), "FP8 operands need a single tile of a");
    validate_scale(check, "a_scale", problem.a_scale, a);
    for (std::size_t j = 0; j < bs.size(); ++j) {
        validate_scale(check, "b_scale", j < problem.b_scales.size() ? problem.b_scales[j] : TensorView(),
                       bs[j]);
    }
}

Shape expected_shape(const GemmProblem& problem, Extent extent, TileIndex at) {
    const auto m = [&] { return problem.a[at.row][0].size(0); };
    const auto n = [&] { return problem.b[0][at.column].size(1); };
    switch (extent) {
        case Extent::m_by_k:
            return problem.a[at.row][at.column].shape();
        case Extent::k_by_n:
            return problem.b[at.row][at.column].shape();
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
    const DType operands = problem.a[0][0].dtype();
    if (is_fp8(operands)) {  // validate_scales() has seen a and b, and the rest may differ in type.
        if (tensor.role.extent != Extent::m_by_k && tensor.role.extent != Extent::k_by_n) {
            check.compute_type(tensor.name, *tensor.view);
        }
        return;
    }
    check.compute_type(tensor.name, *tensor.view);
    const bool is_linear =
        problem.epilogues.empty() || std::holds_alternative<LinearEpilogue>(problem.epilogues[0][0]);
    const DType dtype = tensor.view->dtype();
    if (is_linear && tensor.role.extent == Extent::m_by_n) {
        check.that(!tensor.role.is_output || dtype == operands || dtype == DType::f32,
                   "{} has type {}, but must be f32 or the operands' {}", tensor.name, dtype, operands);
    } else if (tensor.view->axes() == 2) {
        check.dtype(tensor.name, *tensor.view, operands);
    }
}

/// The pairs that gemm.hpp lets share a view.
bool may_be_in_place(const GemmProblem& problem, const NamedView& output, const NamedView& input) {
    const std::string_view written = output.role.name;
    const std::string_view read = input.role.name;
    const bool allowed = written == problem.output_name
                             ? read == "residual" || read == "pre_activation"
                             : written == "gate_gradient" && read == "gate_pre_activation";
    return allowed && !input.role.is_output && same_view(*output.view, *input.view);
}

}  // namespace

void validate_grid(const Check& check, const char* name, const TileGrid& grid) {
    check.that(!grid.empty() && !grid[0].empty(), "the grid of {} is empty", name);
    for (std::size_t row = 1; row < grid.size(); ++row) {
        check.that(grid[row].size() == grid[0].size(),
                   "the grid of {} is ragged: row {} has {} tiles, but row 0 has {}", name, row,
                   grid[row].size(), grid[0].size());
    }
    const bool tiled = has_several_tiles(grid);
    for_each_tile(grid, [&](TileIndex at, const TensorView& tile) {
        const std::string label = tile_name(name, at, tiled);
        check.input(label, tile);
        check.that(tile.axes() == 2, "{} has shape {}, but must be a matrix", label, tile.shape());
        check.that(tile.size(0) == grid[at.row][0].size(0), "{} has {} rows, but {}[{}][0] has {}", label,
                   tile.size(0), name, at.row, grid[at.row][0].size(0));
        check.that(tile.size(1) == grid[0][at.column].size(1), "{} has {} columns, but {}[0][{}] has {}",
                   label, tile.size(1), name, at.column, grid[0][at.column].size(1));
    });
}

void validate_shapes(const Check& check, const GemmProblem& problem) {
    const TileGrid& a = problem.a;
    const TileGrid& b = problem.b;
    const TileGrid& d = problem.d;
    validate_grid(check, "a", a);
    validate_grid(check, "b", b);
    validate_grid(check, problem.output_name, d);
    const bool tiled = is_tiled(problem);
    check.that(a[0].size() == b.size(), "the grid of a has {} columns, but the grid of b has {} rows",
               a[0].size(), b.size());
    for (std::size_t l = 0; l < b.size(); ++l) {
        if (a[0][l].size(1) != b[l][0].size(0)) {
            check.fail("the inner sizes differ: {} has {} columns, but {} has {} rows",
                       tile_name("a", {0, l}, tiled), a[0][l].size(1), tile_name("b", {l, 0}, tiled),
                       b[l][0].size(0));
        }
    }
    check.that(d.size() == a.size() && d[0].size() == b[0].size(),
               "the grid of {} is {} x {}, but must be {} x {}", problem.output_name, d.size(), d[0].size(),
               a.size(), b[0].size());
    for_each_tile(d, [&](TileIndex at, const TensorView& tile) {
        check.shape(tile_name(problem.output_name, at, tiled), tile,
                    expected_shape(problem, Extent::m_by_n, at));
    });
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

void validate(const Check& check, const GemmProblem& problem) {
    validate_shapes(check, problem);
    validate_scales(check, problem);
    const bool tiled = is_tiled(problem);
    check.that(problem.policy.max_sms >= 0, "max_sms is negative: {}", problem.policy.max_sms);

    check.that(problem.epilogues.empty() || problem.epilogues.size() == problem.d.size(),
               "there must be an epilogue per tile");
    for (const std::vector<Epilogue>& row : problem.epilogues) {
        check.that(row.size() == problem.d[0].size(), "there must be an epilogue per tile");
        for (const Epilogue& epilogue : row) {
            validate_epilogue(check, problem, epilogue, tiled);
        }
    }

    std::vector<NamedView> tensors;
    for_each_view(problem, [&](ViewRole role, TileIndex at, const TensorView& view) {
        if (view) {
            const NamedView& tensor =
                tensors.emplace_back(NamedView{tile_name(role.name, at, tiled), role, &view});
            role.is_output ? check.output(tensor.name, view) : check.input(tensor.name, view);
            if (role.extent != Extent::one) {
                check.shape(tensor.name, view, expected_shape(problem, role.extent, at));
            }
            validate_type(check, problem, tensor);
        }
    });
    for (const NamedView& output : tensors) {
        for (const NamedView& other : tensors) {
            if (output.role.is_output && &output != &other && !may_be_in_place(problem, output, other)) {
                check.apart(output.name, *output.view, other.name, *other.view);
            }
        }
    }
}

}  // namespace weft::detail

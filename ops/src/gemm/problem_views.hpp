#pragma once

// The one list of a GEMM's tensors, which validation, slicing, plan keys and autotuning all walk.

#include <cstdint>
#include <variant>

#include "gemm/problem.hpp"

namespace weft::detail {

/// Which of a GEMM's sizes a tensor has.
enum class Extent : std::uint8_t {
    m_by_k,
    k_by_n,  ///< Or, for a weight with block scales, its elements as they are stored.
    m_by_n,
    m,
    n,
    one,
    m_by_any,  ///< A row for each of m: the scales of quantised tokens, or a quantised output.
    weight_scales,
    weight_zero_points,
};

constexpr bool has_m_rows(Extent extent) {
    return extent == Extent::m_by_k || extent == Extent::m_by_n || extent == Extent::m ||
           extent == Extent::m_by_any;
}

struct ViewRole {
    const char* name;
    Extent extent;
    bool is_output = false;
    WeightType scaled_type = WeightType::plain;  ///< Of the elements that weight_scales belong to.
};

/// Calls visit(role, view) for each tensor of an Epilogue, const or not, whether it is present or absent.
template <class AnyEpilogue, class Visit>
void for_each_epilogue_view(AnyEpilogue& epilogue, const Visit& visit) {
    if (auto* linear = std::get_if<LinearEpilogue>(&epilogue)) {
        visit(ViewRole{"bias", Extent::n}, linear->bias);
        visit(ViewRole{"residual", Extent::m_by_n}, linear->residual);
        visit(ViewRole{"a_row_sums", Extent::m, true}, linear->a_row_sums);
    } else if (auto* forward = std::get_if<ActivationEpilogue>(&epilogue)) {
        visit(ViewRole{"bias", Extent::n}, forward->bias);
        visit(ViewRole{"pre_activation", Extent::m_by_n, true}, forward->pre_activation);
        visit(ViewRole{"gate_b", Extent::k_by_n}, forward->gate_b);
        visit(ViewRole{"gate_bias", Extent::n}, forward->gate_bias);
        visit(ViewRole{"gate_pre_activation", Extent::m_by_n, true}, forward->gate_pre_activation);
    } else if (auto* backward = std::get_if<ActivationGradientEpilogue>(&epilogue)) {
        visit(ViewRole{"pre_activation", Extent::m_by_n}, backward->pre_activation);
        visit(ViewRole{"gate_pre_activation", Extent::m_by_n}, backward->gate_pre_activation);
        visit(ViewRole{"gate_gradient", Extent::m_by_n, true}, backward->gate_gradient);
        visit(ViewRole{"activation_output", Extent::m_by_n, true}, backward->activation_output);
        visit(ViewRole{"bias_gradient", Extent::n, true}, backward->bias_gradient);
        visit(ViewRole{"gate_bias_gradient", Extent::n, true}, backward->gate_bias_gradient);
    }
}

/// Calls visit(role, tile index, view) for every tensor of a GemmProblem, const or not, but its column sums.
template <class Problem, class Visit>
void for_each_view(Problem& problem, const Visit& visit) {
    for_each_tile(problem.a, [&](TileIndex at, auto& tile) {
        visit(ViewRole{"a", Extent::m_by_k}, at, tile.values);
        visit(ViewRole{"a_scale", tile.blocks ? Extent::m_by_any : Extent::one}, at, tile.scale);
    });
    const auto visit_weight = [&](TileIndex at, auto& tile) {
        visit(ViewRole{"b", Extent::k_by_n}, at, tile.values);
        if (tile.blocks) {
            visit(ViewRole{"b_scale", Extent::weight_scales, false, tile.blocks->format.type}, at,
                  tile.scale);
            visit(ViewRole{"b_zero_point", Extent::weight_zero_points}, at, tile.blocks->zero_points);
        } else {
            visit(ViewRole{"b_scale", Extent::one}, at, tile.scale);
        }
    };
    for_each_tile(problem.b, visit_weight);
    if (problem.quantized_gate) {
        visit_weight({}, *problem.quantized_gate);
    }
    for_each_tile(problem.d, [&](TileIndex at, auto& tile) {
        visit(ViewRole{"d", Extent::m_by_n, true}, at, tile.values);
        for_each_epilogue_view(tile.epilogue, [&](ViewRole role, auto& view) { visit(role, at, view); });
    });
    if (auto& output = problem.quantized_output) {
        visit(ViewRole{"quantized_d", Extent::m_by_any, true}, TileIndex{}, output->values);
        visit(ViewRole{"d_scale", Extent::m_by_any, true}, TileIndex{}, output->scales);
        visit(ViewRole{"fixed_d_scale", Extent::one}, TileIndex{}, output->fixed_scale);
    }
}

/// The part of a problem with one grid row that makes these rows of d.
inline GemmProblem rows_of(GemmProblem problem, Range rows) {
    for_each_view(problem, [&](ViewRole role, TileIndex, TensorView& view) {
        if (has_m_rows(role.extent)) {
            view = view.rows(rows.empty() ? Range{} : rows);
        }
    });
    return problem;
}

}  // namespace weft::detail

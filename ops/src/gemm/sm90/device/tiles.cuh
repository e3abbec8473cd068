#pragma once

// The shapes of a block's part of the result. A Tile says where that part lies, which operand is the block's
// own, and how wide a product its math warpgroups make.

#include <array>
#include <type_traits>

#include "gemm/sm90/params.hpp"
#include "kernels/support/packet_access.cuh"

namespace weft::detail::sm90 {

/// What a block computes next, in the units of the Axes.
struct Work {
    /// False past the block's last.
    __device__ __forceinline__ explicit operator bool() const { return panels > 0; }

    int row_unit;
    int first_panel;
    int panels;
    int first_step;  ///< Of k. Above 0 only if k has one part.
    int steps;
    int serial;  ///< Numbers the blocks' shares of the tiles, whoever takes them. Negative for a tile's
                 ///< second half.

    // Only in a grouped product. There `row_unit` is the row at which the results of the group's own matrix
    // start.

    struct Span {
        int begin;
        int end;
    };
    int group = 0;
    Span rows{};            ///< Of the group's own matrix where each has one. It may be empty.
    Span k{};               ///< The rows to add up, if the groups lie along k.
    bool shares_b = false;  ///< With the other block of the pair.
};

/// Where one of a Work's boxes of b is, counting through its panels.
__device__ __forceinline__ Axis::Place box_of(const PersistentParams& params, const Work& work, int box) {
    return params.source.locate_box(work.first_panel + box / boxes_per_panel, box % boxes_per_panel);
}

/// Up to 128 rows of one panel: what an epilogue takes at a time.
struct Piece {
    Axis::Place rows;
    Axis::Place columns;
    int panels_left;  ///< In this Work, counting this one.
    bool is_first;    ///< In this Work.
};

/// What tiles share whose boxes of b have all 64 columns.
struct WholeBoxes {
    static __device__ __forceinline__ int bytes_of_b_box(const Axes& /*axes*/) { return box_bytes; }

    /// A math thread's sums as epilogues expect them: 32 for each box.
    template <std::size_t Count>
    static __device__ __forceinline__ std::array<float, Count>& in_whole_boxes(
        std::array<float, Count>& sums) {
        return sums;
    }
};

/// 128 rows of one or two panels. It moves the fewest operand bytes for its products.
struct WideTile : WholeBoxes {
    static constexpr bool is_swapped = false;
    static constexpr int most_sums = panels_per_tile * panel_columns / 2;  ///< Per math thread.

    static __device__ __forceinline__ int pieces(const Axes& /*axes*/, const Work& work) {
        return work.panels;
    }

    static __device__ __forceinline__ Piece piece(const Axes& axes, const Work& work, int index) {
        return {axes.m.locate(work.row_unit), axes.n.locate(work.first_panel + index), work.panels - index,
                index == 0};
    }

    /// Calls visit(the product's width, as a type).
    template <class Params, class Visit>
    static __device__ __forceinline__ void visit_width(const Params& /*params*/, const Work& work,
                                                       const Visit& visit) {
        if (work.panels == panels_per_tile) {
            visit(std::integral_constant<int, panels_per_tile * panel_columns>{});
        } else {
            visit(std::integral_constant<int, panel_columns>{});
        }
    }

    /// Calls visit(whether the own operand is dense along k, whether the common one is), each as a type.
    template <class Params, class Visit>
    static __device__ __forceinline__ void visit_layouts(const Params& params, const Visit& visit) {
        visit_flag(params.source.a_k_major, [&](auto own) __attribute__((always_inline)) {
            visit_flag(params.source.b_k_major,
                       [&](auto common) __attribute__((always_inline)) { visit(own, common); });
        });
    }
};

/// A wide tile with narrower boxes of b, of which more fill the GPU: a width of 7 x 2^n makes a power of two
/// of them. It is for gated panels, whose boxes lie apart anyway. Both operands are dense along k.
struct SlimTile : WideTile {
    static __device__ __forceinline__ int bytes_of_b_box(const Axes& axes) {
        return axes.n.unit_size * box_row_bytes;
    }

    template <std::size_t Count>
    static __device__ __forceinline__ auto in_whole_boxes(const std::array<float, Count>& sums) {
        constexpr std::size_t whole = box_size / 2;
        constexpr std::size_t boxes = Count > most_sums / 2 ? 2 * boxes_per_panel : boxes_per_panel;
        std::array<float, boxes * whole> padded{};
#pragma unroll
        for (std::size_t i = 0; i < Count; ++i) {
            padded[i / (Count / boxes) * whole + i % (Count / boxes)] = sums[i];
        }
        return padded;
    }

    static __device__ __forceinline__ Piece piece(const Axes& axes, const Work& work, int index) {
        Piece piece = WideTile::piece(axes, work, index);
        piece.columns.end = min(piece.columns.end, piece.columns.offset + axes.n.unit_size);
        return piece;
    }

    template <class Params, class Visit>
    static __device__ __forceinline__ void visit_width(const Params& params, const Work& work,
                                                       const Visit& visit) {
        visit_flag(
            params.source.axes.n.unit_size == slim_box, [&](auto is_wider) __attribute__((always_inline)) {
                visit_flag(work.panels == panels_per_tile, [&](auto is_whole) __attribute__((always_inline)) {
                    constexpr int width = (decltype(is_wider)::value ? slim_box : slimmer_box) *
                                          boxes_per_panel * (decltype(is_whole)::value ? panels_per_tile : 1);
                    visit(std::integral_constant<int, width>{});
                });
            });
    }

    template <class Params, class Visit>
    static __device__ __forceinline__ void visit_layouts(const Params& /*params*/, const Visit& visit) {
        visit(std::true_type{}, std::true_type{});
    }
};

/// One panel, and `FewestRows` to `MostRows` rows as the plan says. The operands swap places: b fills the
/// tensor cores' 64 rows, and a takes their columns, whose number is free. So few rows waste no products, and
/// a plan can cut many into tiles that fill the GPU. a is dense along k.
template <int FewestRows, int MostRows>
struct SwappedTile : WholeBoxes {
    static constexpr bool is_swapped = true;
    static constexpr int most_sums = MostRows / 2;

    static __device__ __forceinline__ Axis::Place rows_of(const Axes& axes, const Work& work) {
        Axis::Place rows = axes.m.locate(work.row_unit);
        rows.end = min(rows.end, rows.offset + axes.m.unit_size);
        return rows;
    }

    static __device__ __forceinline__ int pieces(const Axes& axes, const Work& /*work*/) {
        return axes.m.unit_size > block_rows ? 2 : 1;
    }

    static __device__ __forceinline__ Piece piece(const Axes& axes, const Work& work, int index) {
        Axis::Place rows = rows_of(axes, work);
        rows.offset += index * block_rows;
        return {rows, axes.n.locate(work.first_panel), 1, true};
    }

    template <class Params, class Visit>
    static __device__ __forceinline__ void visit_width(const Params& params, const Work& /*work*/,
                                                       const Visit& visit) {
        visit_rows<FewestRows, MostRows>(params.source.axes.m.unit_size, visit);
    }

    template <class Params, class Visit>
    static __device__ __forceinline__ void visit_layouts(const Params& params, const Visit& visit) {
        visit_flag(params.source.b_k_major,
                   [&](auto own) __attribute__((always_inline)) { visit(own, std::true_type{}); });
    }

private:
    template <int Low, int High, class Visit>
    static __device__ __forceinline__ void visit_rows(int rows, const Visit& visit) {
        constexpr int middle = (Low + High) / 2 / swapped_row_step * swapped_row_step;
        if constexpr (Low == High) {
            visit(std::integral_constant<int, Low>{});
        } else if (rows <= middle) {
            visit_rows<Low, middle>(rows, visit);
        } else {
            visit_rows<middle + swapped_row_step, High>(rows, visit);
        }
    }
};

}  // namespace weft::detail::sm90

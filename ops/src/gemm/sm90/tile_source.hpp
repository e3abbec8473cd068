#pragma once

// Where a kernel finds the tensors of a problem. A dense GEMM is a grid of one tile.

#include <array>

#include <cuda.h>

#include "gemm/problem.hpp"
#include "gemm/sm90/geometry.hpp"
#include "matrix_ref.hpp"

namespace weft::detail::sm90 {

/// One axis of a GEMM, in parts: its separately stored tiles, or the segments of a schedule over its one
/// tile. They are cut into units that never straddle two.
struct Axis {
    /// Where a unit starts in its tile. What lies at `end` or beyond is not the unit's, and may be all of it.
    struct Place {
        int tile;
        int offset;
        int end;
        int part;
        int unit;
    };

    void add_part(Range range) {
        begins[parts] = static_cast<int>(range.begin);
        ends[parts] = static_cast<int>(range.end);
        first_units[parts++] = units;
        units += static_cast<int>(ceil_div(range.size(), unit_size));
    }

    WEFT_HOST_DEVICE Place locate(int unit) const {
        int part = 0;
        while (part + 1 < parts && unit >= first_units[part + 1]) {
            ++part;
        }
        return {is_scheduled ? 0 : part, begins[part] + (unit - first_units[part]) * unit_size, ends[part],
                part, unit};
    }

    int unit_size = 0;
    int units = 0;
    int parts = 0;
    bool is_scheduled = false;
    std::array<int, most_segments> begins{};
    std::array<int, most_segments> ends{};
    std::array<int, most_segments> first_units{};
};

/// Tiles of rows, panels of columns and boxes of k.
struct Axes {
    /// With no parts yet.
    Axes(bool is_gated, int tile_rows, int box_columns = box_size)
        : gated(is_gated),
          m{.unit_size = tile_rows},
          n{.unit_size = gated ? box_columns : panel_columns},
          k{.unit_size = box_size} {}
    /// Only a gated problem may have narrower boxes of b.
    Axes(const GemmProblem& problem, int tile_rows, int box_columns = box_size);

    WEFT_HOST_DEVICE int box_columns() const { return gated ? n.unit_size : box_size; }

    bool gated;
    int summed_row_pairs = 0;  ///< The last ones, which a scatter sums. They share no pair with the others.
    Axis m;
    Axis n;
    Axis k;
};

/// Whether k is the dense axis of a tile of a. For a tile of b, pass its transpose.
inline bool is_k_major(const TensorView& operand) {
    return operand.stride(1) == 1;
}

/// Whether TMA can read such a tile.
bool can_map(const TensorView& operand);

/// A map for boxes that are `box_rows` long on the strided axis.
CUtensorMap make_map(const TensorView& operand, int box_rows, const Device& device);

/// A stack of matrices with dense rows, in bytes whatever their type.
struct ByteStack {
    /// Whether TMA can read it.
    bool can_be_mapped() const;

    const void* data = nullptr;
    std::int64_t row_bytes = 0;
    std::int64_t rows = 0;
    std::int64_t row_stride = 0;
    std::int64_t matrices = 1;
    std::int64_t matrix_stride = 0;
};

/// A map of (bytes, rows, matrices), for boxes that are swizzled over their whole width of 64 or 128 bytes.
CUtensorMap make_map(const ByteStack& stack, int box_width, int box_rows, const Device& device);

/// Points a map at a tile that differs from its own only in its address.
void retarget_map(CUtensorMap& map, const TensorView& operand, const Device& device);

/// The operands of a grid with room for `Rows` tiles along m and `Depth` along k.
template <int Rows, int Depth>
struct TileSource {
    /// With no maps yet.
    TileSource(const Axes& units, bool is_a_k_major, bool is_b_k_major)
        : axes(units), a_k_major(is_a_k_major), b_k_major(is_b_k_major) {}

    TileSource(const GemmProblem& problem, const Axes& units, int a_box_rows, const Device& device)
        : axes(units),
          a_k_major(is_k_major(problem.a.front().values)),
          b_k_major(is_k_major(problem.b.front().values.transposed())) {
        for_each_map(problem, [&](CUtensorMap& map, const TensorView& tile, bool is_a) {
            map = is_a ? make_map(tile, a_box_rows, device)
                       : make_map(tile.transposed(), axes.box_columns(), device);
        });
    }

    /// For a problem that differs from the first only in its addresses.
    void retarget(const GemmProblem& problem, const Device& device) {
        for_each_map(problem, [&](CUtensorMap& map, const TensorView& tile, bool /*is_a*/) {
            retarget_map(map, tile, device);
        });
    }

    template <class Visit>
    void for_each_map(const GemmProblem& problem, const Visit& visit) {
        for_each_tile(problem.a, [&](TileIndex at, const Operand& tile) {
            visit(a[at.row][at.column], tile.values, true);
        });
        for_each_tile(problem.b, [&](TileIndex at, const Operand& tile) {
            visit(b[at.row][at.column], tile.values, false);
        });
        if (axes.gated) {
            visit(b[0][1], problem.epilogue<ActivationEpilogue>()->gate_b, false);
        }
    }

    /// Where one of a panel's two boxes is. The gate counts as tile 1.
    WEFT_HOST_DEVICE Axis::Place locate_box(int panel, int box) const {
        Axis::Place place = axes.n.locate(panel);
        place.tile += axes.gated ? box : 0;
        place.offset += axes.gated ? 0 : box * box_size;
        return place;
    }

    std::array<std::array<CUtensorMap, Depth>, Rows> a{};
    std::array<std::array<CUtensorMap, most_tiles>, Depth> b{};
    Axes axes;
    bool a_k_major;
    bool b_k_major;
    bool streams_b = false;  ///< It is read once, and so should be the first to leave L2.
};

/// One tile of d with its linear epilogue. An activation's bias is here too, and the gate's in tile 1.
struct OutputTile {
    MatrixRef d;
    MatrixRef bias;
    MatrixRef residual;
};

using OutputRow = std::array<OutputTile, most_tiles>;

OutputRow make_output_row(const GemmProblem& problem, std::size_t row);

}  // namespace weft::detail::sm90

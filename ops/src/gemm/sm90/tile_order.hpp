#pragma once

#include "gemm/sm90/tile_source.hpp"

namespace weft::detail::sm90 {

/// The order in which the pairs of blocks of a persistent kernel claim the output.
///
/// Its rows run along the blocks' own operand, a pair of units each, and its columns along the common one. It
/// is walked in bands, back and forth, so that the tiles in flight share operands in L2. If the last wave of
/// wide tiles would leave half the pairs idle, they come as single panels instead.
struct TileOrder {
    struct Item {
        int pair;
        int first_unit;  ///< Of the common operand.
        int units;       ///< 2, 1, or 0 for the missing half of a tile at the edge.
        int tile;        ///< Its number; negative for a second half.
    };

    TileOrder() = default;
    TileOrder(const Axes& axes, bool is_swapped, int sm_budget);

    WEFT_HOST_DEVICE Item item(int index) const {
        const int halves_before = index - whole_tiles;
        const bool is_half = halves_before >= 0;
        const int tile = is_half ? whole_tiles + halves_before / 2 : index;

        // The rows that a scatter sums are a band of their own, after all others.
        const bool is_summed = tile >= all_bands_width * band_length;
        const int band = is_summed ? 0 : tile / (band_width * band_length);
        const int start = is_summed ? all_bands_width : band * band_width;
        const int left = all_bands_width - start;
        const int width = is_summed ? summed_width : (left < band_width ? left : band_width);
        const int in_band = tile - start * band_length;
        const int across = start + in_band % width;
        const int along = band % 2 == 0 ? in_band / width : band_length - 1 - in_band / width;

        const int first_unit =
            (bands_run_down ? across : along) * units_per_tile + (is_half ? halves_before % 2 : 0);
        const int wanted = is_half ? 1 : units_per_tile;
        return {bands_run_down ? along : across, first_unit,
                units - first_unit < wanted ? units - first_unit : wanted,
                is_half && halves_before % 2 == 1 ? -1 : tile};
    }

    double waves = 0;  ///< How long the launch takes, in whole tiles.
    int clusters = 0;
    int items = 0;
    int whole_tiles = 0;  ///< Items from here on are halves.
    int tiles = 0;
    int units = 0;
    int units_per_tile = 0;
    bool bands_run_down = true;  ///< A band is a few columns of tiles; otherwise a few rows.
    int band_width = 0;
    int band_length = 0;
    int all_bands_width = 0;
    int summed_width = 0;
};

}  // namespace weft::detail::sm90

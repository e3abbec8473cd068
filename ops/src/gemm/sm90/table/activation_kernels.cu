#include "gemm/sm90/device/kernel.cuh"
#include "gemm/sm90/epilogues/activation.cuh"

namespace weft::detail::sm90 {

std::vector<KernelRow> activation_kernels() {
    using Swapped = SwappedTile<fewest_persistent_rows, most_swapped_rows>;
    return {
        kernel_row<WideTile, ClaimedTiles, ForwardEpilogue<>>(TileKind::wide, EpilogueKind::activation),
        kernel_row<SlimTile, ClaimedTiles, ForwardEpilogue<>>(TileKind::slim, EpilogueKind::activation),
        kernel_row<Swapped, ClaimedTiles, ForwardEpilogue<>>(TileKind::swapped, EpilogueKind::activation),
    };
}

}  // namespace weft::detail::sm90

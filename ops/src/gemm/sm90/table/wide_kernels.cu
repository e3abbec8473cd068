#include "gemm/sm90/device/kernel.cuh"
#include "gemm/sm90/epilogues/add.cuh"
#include "gemm/sm90/epilogues/gradient.cuh"
#include "gemm/sm90/epilogues/scatter.cuh"
#include "gemm/sm90/epilogues/store.cuh"

namespace weft::detail::sm90 {

std::vector<KernelRow> wide_kernels() {
    return {
        kernel_row<WideTile, ClaimedTiles, StoreEpilogue<>>(TileKind::wide, EpilogueKind::store),
        kernel_row<WideTile, ClaimedTiles, ScatterEpilogue>(TileKind::wide, EpilogueKind::scatter),
        kernel_row<WideTile, ClaimedTiles, AddEpilogue>(TileKind::wide, EpilogueKind::add),
        kernel_row<WideTile, ClaimedTiles, GradientEpilogue>(TileKind::wide,
                                                             EpilogueKind::activation_gradient),
    };
}

}  // namespace weft::detail::sm90

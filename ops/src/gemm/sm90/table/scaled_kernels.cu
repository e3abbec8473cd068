#include "gemm/sm90/device/kernel.cuh"
#include "gemm/sm90/epilogues/activation.cuh"
#include "gemm/sm90/epilogues/store.cuh"
#include "gemm/sm90/scaled/main_loop.cuh"

namespace weft::detail::sm90 {

std::vector<KernelRow> scaled_kernels() {
    constexpr int registers = 72;  // The math warps need the others for a second set of sums.
    return {
        kernel_row<WideTile, ClaimedTiles, StoreEpilogue<registers>, ScaledLoop>(TileKind::scaled,
                                                                                 EpilogueKind::store),
        kernel_row<WideTile, ClaimedTiles, ForwardEpilogue<registers>, ScaledLoop>(TileKind::scaled,
                                                                                   EpilogueKind::activation),
    };
}

}  // namespace weft::detail::sm90

#include "gemm/sm90/device/kernel.cuh"
#include "gemm/sm90/epilogues/slice_sum.cuh"
#include "gemm/sm90/epilogues/slice_totals.cuh"

namespace weft::detail::sm90 {

std::vector<KernelRow> slice_kernels() {
    return {
        kernel_row<WideTile, ClaimedSlices, SliceSumEpilogue>(TileKind::wide, EpilogueKind::slice_sum),
        kernel_row<TotalledTile, SlicesInTurn, SliceTotals>(TileKind::short_split, EpilogueKind::slice_sum),
    };
}

}  // namespace weft::detail::sm90

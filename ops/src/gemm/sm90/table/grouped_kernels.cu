#include "gemm/sm90/device/kernel.cuh"
#include "gemm/sm90/epilogues/activation.cuh"
#include "gemm/sm90/epilogues/add.cuh"
#include "gemm/sm90/epilogues/store.cuh"
#include "gemm/sm90/grouped/gradient.cuh"
#include "gemm/sm90/grouped/main_loop.cuh"
#include "gemm/sm90/grouped/scheduler.cuh"

namespace weft::detail::sm90 {
namespace {

template <class Epilogue>
KernelRow grouped_row(EpilogueKind epilogue) {
    return kernel_row<GroupedTile, GroupedTiles, Epilogue, GroupedLoop>(TileKind::grouped, epilogue);
}

}  // namespace

std::vector<KernelRow> grouped_kernels() {
    return {
        grouped_row<StoreEpilogue<>>(EpilogueKind::store),
        grouped_row<AddEpilogue>(EpilogueKind::add),
        grouped_row<ForwardEpilogue<>>(EpilogueKind::activation),
        grouped_row<WeightedGradientEpilogue>(EpilogueKind::activation_gradient),
    };
}

}  // namespace weft::detail::sm90

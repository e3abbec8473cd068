#include "kernels/routing/kernels.hpp"

namespace weft::detail {

void RoutingKernels::sort(const SlotSort& job, Stream& stream) const {
    if (SortFewSlots::takes(job)) {
        run(SortFewSlots{.sort = job}, stream);
        return;
    }
    SlotChunks chunks{.sort = job};
    const Tensor counts({chunks.chunks(), job.experts}, DType::i32, stream);
    chunks.counts = static_cast<std::int32_t*>(counts.data());
    run(CountSlots{chunks}, stream);
    run(ScanCounts{chunks}, stream);
    run(ScanLoads{chunks}, stream);
    run(PlaceSlots{chunks}, stream);
}

}  // namespace weft::detail

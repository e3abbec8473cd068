#include "kernels/routing/kernels.hpp"

#include "kernels/grouped/kernels.hpp"

namespace weft::detail {

void RoutingKernels::compute(const RouterLogits& job, Stream& stream) const {
    GroupedKernels::of(stream.device())
        .run(GroupedProduct::by_rows(Groups::single({0, job.x.size(0)}), job.weight.dtype(),
                                     GroupedOperand::gathered(job.x), Direction::forward, {job.weight}, {},
                                     {.d = StackedMatrix(job.logits), .bias = MatrixRef(job.bias)}),
             stream);
}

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

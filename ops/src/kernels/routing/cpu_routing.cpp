#include <algorithm>

#include "kernels/grouped/kernels.hpp"
#include "kernels/routing/kernels.hpp"

namespace weft::detail {
namespace {

class CpuRoutingKernels final : public RoutingKernels {
public:
    void run(const RoutingJob& job, Stream& stream) const override {
        stream.enqueue([job] {
            std::visit(
                [](const auto& items) {
                    for (std::int64_t item = 0; item < items.count(); ++item) {
                        items(item);
                    }
                },
                job);
        });
    }

    void compute(const RouterLogits& job, Stream& stream) const override {
        GroupedKernels::of(stream.device())
            .run(GroupedProduct::by_rows(Groups::single({0, job.x.size(0)}), job.weight.dtype(),
                                         GroupedOperand::gathered(job.x), Direction::forward, {job.weight},
                                         {}, {.d = StackedMatrix(job.logits), .bias = MatrixRef(job.bias)}),
                 stream);
    }

    void move(const RowMove& job, Stream& stream) const override {
        stream.enqueue([job] {
            for (std::int64_t row = 0; row < job.rows; ++row) {
                bool is_named = false;
                for (int slot = 0; slot < job.top_k; ++slot) {
                    is_named = is_named || job.names_expert(row, slot);
                }
                const std::int64_t start = row * job.row_bytes;
                if (job.source != nullptr && is_named) {
                    std::copy_n(job.source + start, job.row_bytes, job.target + start);
                } else if (job.source == nullptr && !is_named) {
                    std::fill_n(job.target + start, job.row_bytes, std::byte{});
                }
            }
        });
    }
};

}  // namespace

std::shared_ptr<RoutingKernels> RoutingKernels::for_cpu() {
    return std::make_shared<CpuRoutingKernels>();
}

}  // namespace weft::detail

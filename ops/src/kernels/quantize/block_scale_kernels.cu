#include "kernels/quantize/block_scale_kernels.hpp"
#include "kernels/quantize/cuda_block_scale.hpp"
#include "kernels/support/launch_checked.cuh"
#include "kernels/support/packet_access.cuh"

namespace weft::detail {
namespace {

__global__ void dequantize_kernel(QuantizedMatrix matrix, std::int64_t row, std::int64_t column,
                                  MatrixRef part, PacketGrid grid) {
    for_each_item(grid.count(), [&](std::int64_t index) {
        const PacketPosition at = grid.position(index);
        if (at.count == packet_size) {
            Packet values{};
            matrix.for_each_in_row(row + at.row, column + at.column, packet_size,
                                   [&](int i, float value) { values[i] = value; });
            store_packet(part, at, values);
        } else {
            matrix.for_each_in_row(row + at.row, column + at.column, at.count,
                                   [&](int i, float value) { part.set(at.row, at.column + i, value); });
        }
    });
}

class CudaBlockScaleKernels final : public BlockScaleKernels {
public:
    void dequantize(const QuantizedMatrix& matrix, std::int64_t row, std::int64_t column,
                    const TensorView& part, Stream& stream) const override {
        const PacketGrid grid{part.size(0), part.size(1)};
        launch_checked("dequantising", grid.count(), stream, dequantize_kernel, matrix, row, column,
                       MatrixRef(part), grid);
    }

    void quantize_input(const InputQuantization& job, Stream& stream) const override {
        launch_quantize_input(job, stream);
    }
};

}  // namespace

std::shared_ptr<BlockScaleKernels> BlockScaleKernels::for_cuda(const Device& device) {
    const CurrentGpu current(device);
    const OutsideCapture outside;
    check_cuda(load_kernels(dequantize_kernel), "loading kernels", device);
    load_input_kernels(device);
    return std::make_shared<CudaBlockScaleKernels>();
}

}  // namespace weft::detail

#include <weft/cuda_interop.hpp>

#include "cuda/cuda_support.hpp"
#include "cuda/launch.cuh"
#include "kernels/column_sums/bias_gradient_sums.hpp"
#include "kernels/column_sums/column_sum_order.cuh"
#include "kernels/column_sums/kernels.hpp"
#include "kernels/support/packed_rows.hpp"

namespace weft::detail {

namespace {

using Order = ColumnSumOrder;

constexpr int most_slots = 32;
constexpr int partials_in_flight = 24;

__host__ __device__ std::int64_t threads_for(PacketGrid grid) {
    return Order::chunks(grid) * Order::strips(grid) * warp_size;
}

template <class Access>
__global__ void chunk_sums_kernel(MatrixRef matrix, MatrixRef partials, PacketGrid grid) {
    await_previous_kernel();
    for_each_item(threads_for(grid), [&](std::int64_t thread) {
        const std::int64_t chunk = thread / warp_size / Order::strips(grid);
        const std::int64_t strip = thread / warp_size % Order::strips(grid);
        const Packet sums = Order::sum_chunk<Access>(matrix, grid, chunk, strip);
        const std::int64_t column = strip * Order::strip_columns + Order::lane_column();
        if (thread % warp_size < Order::lanes_per_row && column < grid.columns) {
            PackedAccess<float>::store(partials, {chunk, column, packet_size}, sums);
        }
    });
}

/// A block takes a strip, and its row y of threads is slot y.
__global__ void __launch_bounds__(most_slots* Order::strip_columns)
    finish_sums_kernel(MatrixRef partials, PacketGrid grid, MatrixRef sums, bool accumulate) {
    __shared__ float slot_sums[most_slots * Order::strip_columns];
    const std::int64_t column = std::int64_t{blockIdx.x} * Order::strip_columns + threadIdx.x;
    const bool inside = column < grid.columns;
    await_previous_kernel();
    float sum = 0;
    for (std::int64_t row = threadIdx.y; inside && row < grid.rows;) {
        std::array<float, partials_in_flight> values{};
#pragma unroll
        for (float& value : values) {
            value = row < grid.rows ? *partials.address<float>(row, column) : 0.0F;
            row += blockDim.y;
        }
#pragma unroll
        for (const float value : values) {
            sum += value;
        }
    }
    slot_sums[threadIdx.y * Order::strip_columns + threadIdx.x] = sum;
    __syncthreads();
    if (inside && threadIdx.y == 0) {
        Order::finish(slot_sums, static_cast<int>(blockDim.y), sums, column, accumulate);
    }
}

auto* chunk_sums_kernel_for(DType dtype, bool packed_halves) {
    using Kernel = void (*)(MatrixRef, MatrixRef, PacketGrid);
    return visit_access(dtype, packed_halves,
                        [](auto access) -> Kernel { return chunk_sums_kernel<decltype(access)>; });
}

/// Room for `rows` partial sums of each element of `sums`; absent if that is.
Tensor make_partials(std::int64_t rows, const TensorView& sums, Stream& stream) {
    return sums ? Tensor({rows, ceil_div(sums.size(0), packet_size) * packet_size}, DType::f32, stream)
                : Tensor();
}

void finish_sums(const TensorView& partials, int slots, const TensorView& sums, bool accumulate,
                 Stream& stream) {
    if (sums) {
        const CurrentGpu current(stream.device());
        const PacketGrid grid{partials.size(0), sums.size(0)};
        check_cuda(
            launch_early(dim3(Order::strips(grid)), dim3(Order::strip_columns, slots), cuda_handle(stream),
                         finish_sums_kernel, MatrixRef(partials), grid, MatrixRef(sums), accumulate),
            "column sums", stream.device());
    }
}

class CudaColumnSumKernels final : public ColumnSumKernels {
public:
    void sum(const ColumnSum& job, Stream& stream) const override {
        const CurrentGpu current(stream.device());
        const PacketGrid grid{job.matrix.size(0), job.matrix.size(1)};
        const Tensor partials = make_partials(Order::chunks(grid), job.sums, stream);
        check_cuda(launch_early(grid_over(threads_for(grid)), dim3(elementwise_threads), cuda_handle(stream),
                                chunk_sums_kernel_for(job.matrix.dtype(), are_packed_halves({job.matrix})),
                                MatrixRef(job.matrix), MatrixRef(partials), grid),
                   "column sums", stream.device());
        finish_sums(partials, Order::slots, job.sums, job.accumulate, stream);
    }
};

}  // namespace

std::shared_ptr<ColumnSumKernels> ColumnSumKernels::for_cuda(const Device& device) {
    const CurrentGpu current(device);
    const OutsideCapture outside;
    check_cuda(
        load_kernels(finish_sums_kernel, chunk_sums_kernel_for(DType::f32, false),
                     chunk_sums_kernel_for(DType::f16, true), chunk_sums_kernel_for(DType::bf16, true)),
        "loading kernels", device);
    return std::make_shared<CudaColumnSumKernels>();
}

void add_up_partials(const TensorView& partials, const TensorView& sums, Stream& stream) {
    if (const std::int64_t slots = ceil_div(partials.size(0), partials_in_flight); slots <= most_slots) {
        finish_sums(partials, static_cast<int>(slots), sums, false, stream);
    } else {
        column_sums({partials, sums}, stream);
    }
}

BiasGradientSums::BiasGradientSums(const ActivationGradientEpilogue& epilogue, std::int64_t partial_rows,
                                   Stream& stream)
    : epilogue_(epilogue),
      z_(make_partials(partial_rows, epilogue.bias_gradient, stream)),
      gate_(make_partials(partial_rows, epilogue.gate_bias_gradient, stream)) {}

void BiasGradientSums::finish(Stream& stream) const {
    finish_sums(z_, most_slots, epilogue_.bias_gradient, epilogue_.accumulate_bias_gradients, stream);
    finish_sums(gate_, most_slots, epilogue_.gate_bias_gradient, epilogue_.accumulate_bias_gradients, stream);
}

}  // namespace weft::detail

#include <cuda_fp8.h>

#include <weft/cuda_interop.hpp>

#include "cuda/cuda_support.hpp"
#include "cuda/launch.cuh"
#include "kernels/quantize/block_scale_kernels.hpp"
#include "kernels/quantize/cuda_block_scale.hpp"
#include "kernels/support/packed_rows.hpp"
#include "kernels/support/packet_access.cuh"

namespace weft::detail {
namespace {

/// Fills `part` with what the elements from [row, column] on stand for.
struct Dequantization {
    QuantizedMatrix matrix;
    std::int64_t row;
    std::int64_t column;
    MatrixRef part;
    PacketGrid grid;
};

__global__ void dequantize_kernel(const __grid_constant__ Dequantization job) {
    await_previous_kernel();
    for_each_item(job.grid.count(), [&](std::int64_t index) {
        const PacketPosition at = job.grid.position(index);
        const auto for_each = [&](int count, const auto& visit) {
            job.matrix.for_each_in_row(job.row + at.row, job.column + at.column, count, visit);
        };
        if (at.count == packet_size) {
            Packet values{};
            for_each(packet_size, [&](int i, float value) { values[i] = value; });
            store_packet(job.part, at, values);
        } else {
            for_each(at.count, [&](int i, float value) { job.part.set(at.row, at.column + i, value); });
        }
    });
}

// The usual layouts. A warp takes a strip of one row, and each of its lanes looks up the block of one run.

constexpr int run_packets = 4;
constexpr int run_columns = run_packets * packet_size;
constexpr int strip_columns = warp_size * run_columns;
constexpr int strips_per_block = elementwise_threads / warp_size;

template <WeightType Type>
using StoredPacket = std::conditional_t<Type == WeightType::fp8, uint2, std::uint32_t>;

/// These loads are the first to leave the cache, which is for the result.
__device__ __forceinline__ void load_once(const std::uint32_t* address, std::uint32_t& stored) {
    asm volatile("ld.global.cs.u32 %0, [%1];" : "=r"(stored) : "l"(address));
}

__device__ __forceinline__ void load_once(const uint2* address, uint2& stored) {
    asm volatile("ld.global.cs.v2.u32 {%0, %1}, [%2];" : "=r"(stored.x), "=r"(stored.y) : "l"(address));
}

/// As QuantizedMatrix::get(), before the scale.
template <WeightType Type>
__device__ __forceinline__ Packet decode(StoredPacket<Type> stored, float zero_point) {
    Packet values;
#pragma unroll
    for (int i = 0; i < packet_size; ++i) {
        if constexpr (Type == WeightType::fp8) {
            const auto bytes = static_cast<std::uint16_t>((i < 4 ? stored.x : stored.y) >> (8 * (i & 2)));
            const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3);
            values[i] = i % 2 == 0 ? __low2float(pair) : __high2float(pair);
        } else if constexpr (Type == WeightType::fp4) {
            // The sign on top, and the rest where an f32's exponent meets its fraction.
            const auto spread = static_cast<std::int32_t>(stored << (28 - 4 * i)) >> 6;
            values[i] = __uint_as_float(spread & 0x81c00000U) * 0x1p126F;
        } else {
            // The last bit of 2^23 is worth 1.
            values[i] = __uint_as_float((stored >> (4 * i) & 15U) | 0x4b000000U) - (0x1p23F + zero_point);
        }
    }
    return values;
}

template <WeightType Type, class T>
__global__ void dequantize_strips_kernel(const __grid_constant__ Dequantization job,
                                         unsigned strips_per_row) {
    const unsigned strip = blockIdx.x * strips_per_block + threadIdx.x / warp_size;
    const std::int64_t row = strip / strips_per_row;
    const std::int64_t first = std::int64_t{strip % strips_per_row} * strip_columns;
    const auto lane = static_cast<int>(threadIdx.x % warp_size);
    const auto width = static_cast<int>(min(job.grid.columns - first, std::int64_t{strip_columns}));
    await_previous_kernel();
    if (row >= job.grid.rows) {
        return;
    }
    const auto has = [&](int i) { return (i * warp_size + lane) * packet_size < width; };
    const auto* from = reinterpret_cast<const StoredPacket<Type>*>(
                           job.matrix.values.address<std::uint8_t>(job.row + row, 0)) +
                       (job.column + first) / packet_size + lane;
    StoredPacket<Type> stored[run_packets]{};
#pragma unroll
    for (int i = 0; i < run_packets; ++i) {
        if (has(i)) {
            load_once(from + i * warp_size, stored[i]);
        }
    }
    const QuantizedMatrix::Block own =
        job.matrix.block_at(job.row + row, job.column + first + min(lane * run_columns, width - 1));
    uint4* to = PackedAccess<T>::address(job.part, {row, first, packet_size}) + lane;
#pragma unroll
    for (int i = 0; i < run_packets; ++i) {
        const int run = (i * warp_size + lane) / run_packets;
        const float scale = __shfl_sync(whole_warp, own.scale, run);
        Packet values = decode<Type>(
            stored[i], Type == WeightType::int4 ? __shfl_sync(whole_warp, own.zero_point, run) : 0);
#pragma unroll
        for (float& value : values) {
            value *= scale;
        }
        if (has(i)) {
            to[i * warp_size] = pack<T>(values);
        }
    }
}

template <class T>
auto* strips_kernel_for(WeightType type) {
    if (type == WeightType::fp8) {
        return &dequantize_strips_kernel<WeightType::fp8, T>;
    }
    return type == WeightType::fp4 ? &dequantize_strips_kernel<WeightType::fp4, T>
                                   : &dequantize_strips_kernel<WeightType::int4, T>;
}

bool suits_strips(const Dequantization& job, const TensorView& part) {
    const MatrixRef& values = job.matrix.values;
    const std::int64_t alignment = is_4_bit(job.matrix.format.type) ? packet_size / 2 : packet_size;
    return are_packed_halves({part}) && job.grid.count() <= INT32_MAX && values.column_stride == 1 &&
           values.row_stride % alignment == 0 &&
           reinterpret_cast<std::intptr_t>(values.data) % alignment == 0 && job.column % run_columns == 0 &&
           job.matrix.format.block_in % run_columns == 0;
}

/// Enough for the tokens with Q, K and V.
using ScaleCopies = std::array<ScaleCopy, 4>;

/// The grid's second axis picks a job.
__global__ void copy_scales_kernel(const __grid_constant__ ScaleCopies jobs) {
    const ScaleCopy& job = jobs[blockIdx.y];
    await_previous_kernel();
    for_each_item(job.rows * job.columns, [&](std::int64_t index) {
        const std::int64_t row = index % job.rows;
        const std::int64_t column = index / job.rows;
        *job.copy.address<float>(row, column) =
            job.matrix.block_at(row * job.row_step, column * job.column_step).scale;
    });
}

class CudaBlockScaleKernels final : public BlockScaleKernels {
public:
    void dequantize(const QuantizedMatrix& matrix, std::int64_t row, std::int64_t column,
                    const TensorView& part, Stream& stream) const override {
        const CurrentGpu current(stream.device());
        const Dequantization job{matrix, row, column, MatrixRef(part), {part.size(0), part.size(1)}};
        const auto launch = [&](std::int64_t threads, auto* kernel, auto... arguments) {
            check_cuda(launch_early(grid_over(threads), dim3(elementwise_threads), cuda_handle(stream),
                                    kernel, job, arguments...),
                       "dequantising", stream.device());
        };
        if (!suits_strips(job, part)) {
            launch(job.grid.count(), dequantize_kernel);
            return;
        }
        const std::int64_t strips_per_row = ceil_div(part.size(1), strip_columns);
        launch(part.size(0) * strips_per_row * warp_size,
               part.dtype() == DType::bf16 ? strips_kernel_for<BFloat16>(matrix.format.type)
                                           : strips_kernel_for<Float16>(matrix.format.type),
               static_cast<unsigned>(strips_per_row));
    }

    void quantize_input(const InputQuantization& job, Stream& stream) const override {
        launch_quantize_input(job, stream);
    }
};

}  // namespace

void launch_copy_scales(std::span<const ScaleCopy> jobs, Stream& stream) {
    const CurrentGpu current(stream.device());
    while (!jobs.empty()) {
        ScaleCopies batch{};
        dim3 grid(1, static_cast<unsigned>(std::min(jobs.size(), batch.size())));
        for (unsigned i = 0; i < grid.y; ++i) {
            batch[i] = jobs[i];
            grid.x = std::max(grid.x, grid_over(jobs[i].rows * jobs[i].columns).x);
        }
        check_cuda(
            launch_early(grid, dim3(elementwise_threads), cuda_handle(stream), copy_scales_kernel, batch),
            "copying scales", stream.device());
        jobs = jobs.subspan(grid.y);
    }
}

std::shared_ptr<BlockScaleKernels> BlockScaleKernels::for_cuda(const Device& device) {
    const CurrentGpu current(device);
    const OutsideCapture outside;
    check_cuda(load_kernels(dequantize_kernel, copy_scales_kernel), "loading kernels", device);
    for (const WeightType type : {WeightType::fp8, WeightType::int4, WeightType::fp4}) {
        check_cuda(load_kernels(strips_kernel_for<BFloat16>(type), strips_kernel_for<Float16>(type)),
                   "loading kernels", device);
    }
    load_input_kernels(device);
    return std::make_shared<CudaBlockScaleKernels>();
}

}  // namespace weft::detail

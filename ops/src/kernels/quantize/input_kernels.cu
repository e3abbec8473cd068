// Quantising rows in one pass. A thread block holds a piece of a row in registers while it finds the scale.

#include <weft/cuda_interop.hpp>

#include "cuda/cuda_support.hpp"
#include "cuda/launch.cuh"
#include "kernels/activation/activation_blocks.cuh"
#include "kernels/quantize/cuda_block_scale.hpp"
#include "kernels/quantize/input_packets.cuh"
#include "kernels/support/packed_rows.hpp"

namespace weft::detail {
namespace {

constexpr int most_piece_threads = 1024;

/// Rows that are stored as they are.
template <class Access>
struct StoredRows {
    using Raw = typename Access::Raw;

    __device__ Raw load(const MatrixRef& x, PacketPosition at) const { return Access::load(x, at); }
    __device__ Packet values(const MatrixRef& /*x*/, const Raw& raw) const { return Access::widen(raw); }
};

/// Rows that an activation makes.
template <class Access>
struct ActivatedRows {
    using Raw = SavedPacket<Access>;

    __device__ Raw load(const MatrixRef& /*x*/, PacketPosition at) const {
        const auto raw_z = Access::load(z, at);
        return {raw_z, gate ? Access::load(gate, at) : raw_z};
    }

    /// Every activation of zeros is zero, so the end of a ragged packet stays out of the scale.
    __device__ Packet values(const MatrixRef& x, const Raw& raw) const {
        const Packet exact = visit_activation(activation, [&](auto kind) {
            return activate_packet<decltype(kind)::value>(Access::widen(raw.z), Access::widen(raw.gate));
        });
        return visit_compute_type(x.dtype, [&](auto type) {
            return PackedAccess<decltype(type)>::widen(PackedAccess<decltype(type)>::narrow(exact));
        });
    }

    Activation activation;
    MatrixRef z;
    MatrixRef gate;
};

/// The maximum over the thread block.
__device__ __forceinline__ std::uint32_t largest_in_piece(std::uint32_t largest) {
    __shared__ std::uint32_t of_warp[most_piece_threads / warp_size];
    const unsigned lane = threadIdx.x % warp_size;
    largest = __reduce_max_sync(whole_warp, largest);
    if (lane == 0) {
        of_warp[threadIdx.x / warp_size] = largest;
    }
    __syncthreads();
    return __reduce_max_sync(whole_warp, lane < blockDim.x / warp_size ? of_warp[lane] : 0);
}

/// The grid is [tokens, pieces]. Each thread holds `Held` packets.
template <class Rows, int Held>
__global__ void __launch_bounds__(most_piece_threads)
    quantize_rows_kernel(const __grid_constant__ InputQuantization job, const __grid_constant__ Rows rows) {
    const PacketGrid grid{job.tokens, job.features};
    const std::int64_t step = blockDim.x * packet_size;
    const std::int64_t first = blockIdx.y * step * Held + threadIdx.x * packet_size;
    const auto position = [&](int i) { return grid.at(blockIdx.x, first + i * step); };
    const auto has = [&](int i) { return first + i * step < job.features; };
    await_previous_kernel();

    typename Rows::Raw raw[Held]{};
#pragma unroll
    for (int i = 0; i < Held; ++i) {
        if (has(i)) {
            raw[i] = rows.load(job.x, position(i));
        }
    }
    Packet values[Held];
    std::uint32_t largest[Held];
    std::uint32_t of_token = 0;
#pragma unroll
    for (int i = 0; i < Held; ++i) {
        values[i] = rows.values(job.x, raw[i]);
        largest[i] = largest_bits_of(values[i]);
        of_token = max(of_token, largest[i]);
    }
    if (job.scaling == InputScaling::token) {
        // Where a row is too long for one block, each of its blocks reads all of it.
#pragma unroll 1
        for (std::int64_t column = threadIdx.x * packet_size; gridDim.y > 1 && column < job.features;
             column += step) {
            of_token = max(
                of_token, largest_bits_of(rows.values(job.x, rows.load(job.x, grid.at(blockIdx.x, column)))));
        }
        of_token = largest_in_piece(of_token);
    }
    PacketScale scale;
#pragma unroll
    for (int i = 0; i < Held; ++i) {
        scale.advance(job, i, largest[i], of_token);
        if (has(i)) {
            write_quantized(job, position(i), values[i], scale);
        }
    }
}

template <int Held, class Rows>
void launch_holding(const InputQuantization& job, const Rows& rows, Stream& stream) {
    // Few tokens are cut finer, to spread them over more SMs.
    const int most_threads =
        job.scaling == InputScaling::token ? most_piece_threads : (job.tokens <= 32 ? 2 : 8) * warp_size;
    const std::int64_t warps = ceil_div(job.features, warp_size * Held * packet_size);
    const std::int64_t pieces = ceil_div(warps, most_threads / warp_size);
    const CurrentGpu current(stream.device());
    check_cuda(launch_early(dim3(static_cast<unsigned>(job.tokens), static_cast<unsigned>(pieces)),
                            dim3(static_cast<unsigned>(ceil_div(warps, pieces) * warp_size)),
                            cuda_handle(stream), quantize_rows_kernel<Rows, Held>, job, rows),
               "quantising an input", stream.device());
}

/// The packets that make 64 bytes of loads, which it takes to keep memory busy.
template <class Rows>
constexpr int streaming_packets = sizeof(typename Rows::Raw) <= 16 ? 4 : 2;

template <class Rows>
void launch_on_rows(const InputQuantization& job, const Rows& rows, Stream& stream) {
    // A small job takes as long as one thread does.
    constexpr std::int64_t most_small_tokens = 512;
    if (job.tokens <= most_small_tokens &&
        (job.scaling != InputScaling::token || job.features <= most_piece_threads * packet_size)) {
        launch_holding<1>(job, rows, stream);
    } else {
        launch_holding<streaming_packets<Rows>>(job, rows, stream);
    }
}

template <class... Rows>
cudaError_t load_on_rows() {
    return load_kernels(quantize_rows_kernel<Rows, 1>...,
                        quantize_rows_kernel<Rows, streaming_packets<Rows>>...);
}

bool has_packed_halves(const InputQuantization& job) {
    return size_of(job.x.dtype) == 2 && job.x.aligned_rows && job.features % packet_size == 0;
}

}  // namespace

void load_input_kernels(const Device& device) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
        visit_access(dtype, dtype != DType::f32, [&](auto access) {
            using Access = decltype(access);
            check_cuda(load_on_rows<StoredRows<Access>, ActivatedRows<Access>>(), "loading kernels", device);
        });
    }
}

void launch_quantize_input(const InputQuantization& job, Stream& stream) {
    visit_access(job.x.dtype, has_packed_halves(job),
                 [&](auto access) { launch_on_rows(job, StoredRows<decltype(access)>{}, stream); });
}

void launch_activate_and_quantize(Activation activation, const TensorView& z, const TensorView& gate,
                                  const InputQuantization& job, Stream& stream) {
    visit_access(job.x.dtype, has_packed_halves(job) && are_packed_halves({z, gate}), [&](auto access) {
        launch_on_rows(job, ActivatedRows<decltype(access)>{activation, MatrixRef(z), MatrixRef(gate)},
                       stream);
    });
}

}  // namespace weft::detail

#include "cuda/flags.cuh"
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "cuda/peer_kernels.hpp"

namespace weft::detail {
namespace {

constexpr int reduce_threads = 512;
constexpr int warp_threads = 32;

static_assert(travel_packet == packet_size);

/// A thread for each rank.
__global__ void flag_step_kernel(const __grid_constant__ FlagStep step, WaitLimit limit) {
    const std::uint32_t epoch = *step.epoch;
    if (std::uint32_t* flag = step.signals[threadIdx.x]) {
        raise_flag(flag, epoch);
    }
    __syncthreads();
    if (const std::uint32_t* flag = step.waits[threadIdx.x]) {
        await_flag(flag, epoch, limit);
    }
    __syncthreads();
    if (step.advance && threadIdx.x == 0) {
        *step.epoch = epoch + 1;
    }
}

/// The small all-reduce's Team. Warps take turns by block, so that a small tensor still uses all blocks.
struct BlockTeam {
    using Values = Packet;

    __device__ int first() const {
        const unsigned warp = threadIdx.x / warp_threads * gridDim.x + blockIdx.x;
        return static_cast<int>(warp * warp_threads + threadIdx.x % warp_threads);
    }
    __device__ int stride() const { return job.blocks * reduce_threads; }

    __device__ Packet load(const MatrixRef& matrix, int row, int column, int count) const {
        return load_packet(matrix, {row, column, count});
    }
    __device__ void store(const MatrixRef& matrix, int row, int column, int count,
                          const Packet& values) const {
        store_packet(matrix, {row, column, count}, values);
    }
    __device__ void add(Packet& sum, const Packet& term) const { add_to(sum, term); }

    __device__ void meet(std::uint32_t epoch) const {
        const int peer = static_cast<int>(threadIdx.x);
        const bool is_other = peer < job.size && peer != job.rank;
        __syncthreads();
        if (is_other) {
            raise_flag(&job.controls[peer]->blocks[blockIdx.x].arrived[job.rank], epoch);
            await_flag(&job.controls[job.rank]->blocks[blockIdx.x].arrived[peer], epoch, limit);
        }
        __syncthreads();
    }

    const SmallAllReduce& job;
    const WaitLimit& limit;
};

/// Every block takes part in every call, with packets or without, so that the blocks' epochs stay equal.
__global__ void __launch_bounds__(reduce_threads)
    small_all_reduce_kernel(const __grid_constant__ SmallAllReduce job,
                            const __grid_constant__ WaitLimit limit) {
    std::uint32_t& epoch = job.controls[job.rank]->blocks[blockIdx.x].epoch;
    const std::uint32_t last_epoch = epoch;
    const BlockTeam team{job, limit};
    SmallReducer<BlockTeam>(job, team, last_epoch).run();
    if (threadIdx.x == 0) {
        epoch = last_epoch + 2;
    }
}

}  // namespace

cudaError_t load_peer_kernels() {
    return load_kernels(flag_step_kernel, small_all_reduce_kernel);
}

cudaError_t launch_flag_step(const FlagStep& step, const WaitLimit& limit, cudaStream_t stream) {
    flag_step_kernel<<<1, most_peers, 0, stream>>>(step, limit);
    return cudaGetLastError();
}

cudaError_t launch_small_all_reduce(const SmallAllReduce& job, const WaitLimit& limit, cudaStream_t stream) {
    small_all_reduce_kernel<<<job.blocks, reduce_threads, 0, stream>>>(job, limit);
    return cudaGetLastError();
}

}  // namespace weft::detail

#include "cuda/flags.cuh"
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "cuda/peer_kernels.hpp"
#include "cuda/row_norm.cuh"

namespace weft::detail {
namespace {

constexpr int reduce_threads = 512;
constexpr int warp_threads = 32;

static_assert(travel_packet == packet_size);
static_assert(reduce_threads == most_row_threads && reduce_threads >= most_reduce_blocks * most_peers);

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
template <class T>
struct BlockTeam {
    using Access = RowAccess<T>;
    using Values = Packet;

    __device__ int first() const {
        const unsigned warp = threadIdx.x / warp_threads * gridDim.x + blockIdx.x;
        return static_cast<int>(warp * warp_threads + threadIdx.x % warp_threads);
    }
    __device__ int stride() const { return job.blocks * reduce_threads; }

    __device__ Packet load(const MatrixRef& matrix, int row, int column, int count) const {
        return Access::widen(Access::load(matrix, {row, column, count}));
    }
    __device__ Packet load_bias(const MatrixRef& matrix, int row, int column, int count) const {
        return Access::read_vector(matrix, {row, column, count});
    }
    __device__ void store(const MatrixRef& matrix, int row, int column, int count,
                          const Packet& values) const {
        Access::store(matrix, {row, column, count}, values);
    }
    __device__ void add(Packet& sum, const Packet& term) const { add_to(sum, term); }

    /// On this rank too, and in every call, so that no flag falls half way round the epochs behind.
    __device__ void raise_flags(std::uint32_t epoch) const {
        __syncthreads();
        if (static_cast<int>(threadIdx.x) < job.size) {
            raise_flag(&job.controls[threadIdx.x]->blocks[blockIdx.x].arrived[job.rank], epoch);
        }
    }

    __device__ void meet(std::uint32_t epoch) const {
        const int peer = static_cast<int>(threadIdx.x);
        raise_flags(epoch);
        if (peer < job.size && peer != job.rank) {
            await_flag(&job.controls[job.rank]->blocks[blockIdx.x].arrived[peer], epoch, limit);
        }
        __syncthreads();
    }

    const SmallAllReduce& job;
    const WaitLimit& limit;
};

/// The Team of a job with a norm.
template <class T>
struct NormingTeam : BlockTeam<T> {
    __device__ void meet_all(std::uint32_t epoch) const {
        const SmallAllReduce& job = this->job;
        const int block = static_cast<int>(threadIdx.x) / job.size;
        const int peer = static_cast<int>(threadIdx.x) % job.size;
        this->raise_flags(epoch);
        // A block without rows may leave: the first one always stays, and holds the next call back.
        if (block < job.blocks && rows.first_row() < job.rows) {
            await_flag(&job.controls[job.rank]->blocks[block].arrived[peer], epoch, this->limit);
        }
        __syncthreads();
    }

    __device__ __forceinline__ void norm(const InboxTerms& terms, const NormedSum& sum) const {
        run_normed_sum(rows, terms, sum, weight);
    }

    RowTeam<T>& rows;
    const NormWeight<T>& weight;
};

/// Every block takes part in every call, with packets or without, so that the blocks' epochs stay equal.
template <bool Norms, class Team>
__device__ __forceinline__ void run_block(const SmallAllReduce& job, const Team& team) {
    std::uint32_t& epoch = job.controls[job.rank]->blocks[blockIdx.x].epoch;
    const std::uint32_t last_epoch = epoch;
    SmallReducer<Team, Norms>(job, team, last_epoch).run();
    if (threadIdx.x == 0) {
        epoch = last_epoch + 2;
    }
}

template <class T>
__global__ void __launch_bounds__(reduce_threads)
    small_all_reduce_kernel(const __grid_constant__ SmallAllReduce job,
                            const __grid_constant__ WaitLimit limit) {
    run_block<false>(job, BlockTeam<T>{job, limit});
}

template <class T>
__global__ void __launch_bounds__(reduce_threads)
    normed_all_reduce_kernel(const __grid_constant__ SmallAllReduce job,
                             const __grid_constant__ WaitLimit limit, int warps) {
    __shared__ RowSumSlots slots;
    RowTeam<T> rows(job.columns, warps, slots);
    const NormWeight<T> weight(rows, job.norm, /*may_hold=*/true);  // Arrives while the terms travel.
    run_block<true>(job, NormingTeam<T>{{job, limit}, rows, weight});
}

}  // namespace

cudaError_t load_peer_kernels() {
    return load_kernels(flag_step_kernel, small_all_reduce_kernel<BFloat16>, small_all_reduce_kernel<Float16>,
                        small_all_reduce_kernel<float>, small_all_reduce_kernel<Streamed>,
                        normed_all_reduce_kernel<BFloat16>, normed_all_reduce_kernel<Float16>,
                        normed_all_reduce_kernel<float>, normed_all_reduce_kernel<Streamed>);
}

cudaError_t launch_flag_step(const FlagStep& step, const WaitLimit& limit, cudaStream_t stream) {
    flag_step_kernel<<<1, most_peers, 0, stream>>>(step, limit);
    return cudaGetLastError();
}

cudaError_t launch_small_all_reduce(const SmallAllReduce& job, const WaitLimit& limit, cudaStream_t stream) {
    const DType dtype = job.term.dtype;
    const bool aligned = job.term.aligned_rows && is_aligned(job.normed_sum());
    if (job.norm) {
        auto* kernel = visit_row_type(dtype, job.columns, aligned,
                                      [](auto type) { return &normed_all_reduce_kernel<decltype(type)>; });
        const int warps = row_warps(job.columns, dtype, ceil_div(job.rows, job.blocks));
        kernel<<<job.blocks, reduce_threads, 0, stream>>>(job, limit, warps);
    } else {
        // It holds no rows, so only their last packet's width matters.
        auto* kernel = visit_row_type(dtype, job.columns % packet_size, aligned,
                                      [](auto type) { return &small_all_reduce_kernel<decltype(type)>; });
        kernel<<<job.blocks, reduce_threads, 0, stream>>>(job, limit);
    }
    return cudaGetLastError();
}

}  // namespace weft::detail

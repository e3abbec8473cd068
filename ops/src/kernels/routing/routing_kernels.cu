#include <weft/cuda_interop.hpp>

#include "cuda/cuda_support.hpp"
#include "cuda/launch.cuh"
#include "kernels/routing/few_logits.cuh"
#include "kernels/routing/kernels.hpp"
#include "kernels/routing/packed_combine.cuh"
#include "kernels/routing/row_move.cuh"

namespace weft::detail {
namespace {

template <class Job>
constexpr int block_threads = Job::lanes > Warp::size ? Job::lanes : 128;

/// Launched early, its blocks hold room on SMs while the kernel before it ends. That kernel is a grouped
/// product or another of these, which wait for no other rank; one that does lets nothing start early.
template <class Job>
__global__ void __launch_bounds__(block_threads<Job>) routing_kernel(const __grid_constant__ Job job) {
    constexpr int per_block = block_threads<Job> / Job::lanes;
    const std::int64_t item = std::int64_t{blockIdx.x} * per_block + threadIdx.x / Job::lanes;
    await_previous_kernel();
    if (item < job.count()) {
        job(item);
    }
}

/// The grid's limit of 2^31 - 1 blocks is past what any memory holds items for.
template <class Job>
void launch_job(const Job& job, Stream& stream) {
    const auto blocks = static_cast<unsigned>(ceil_div(job.count(), block_threads<Job> / Job::lanes));
    check_cuda(
        launch_early(dim3(blocks), dim3(block_threads<Job>), cuda_handle(stream), routing_kernel<Job>, job),
        "routing", stream.device());
}

// With few slots, fewer registers let more threads keep loads in flight.
template <class T>
using NarrowCombine = PackedCombine<T, 2>;
template <class T>
using WideCombine = PackedCombine<T, is_half<T> ? 8 : 4>;

void launch_job(const CombineRows& job, Stream& stream) {
    if (!is_packed(job)) {
        launch_job<CombineRows>(job, stream);
        return;
    }
    const auto launch = [&](auto type) {
        if (job.top_k <= 2) {
            launch_job(NarrowCombine<decltype(type)>{job}, stream);
        } else {
            launch_job(WideCombine<decltype(type)>{job}, stream);
        }
    };
    if (job.sums.dtype == DType::bf16) {
        launch(BFloat16{});
    } else if (job.sums.dtype == DType::f16) {
        launch(Float16{});
    } else {
        launch(float{});
    }
}

class CudaRoutingKernels final : public RoutingKernels {
public:
    void run(const RoutingJob& job, Stream& stream) const override {
        const CurrentGpu current(stream.device());
        std::visit(
            [&](const auto& items) {
                if (items.count() > 0) {
                    launch_job(items, stream);
                }
            },
            job);
    }

    /// Not launched early, since its blocks would keep a GEMM on another stream off their SMs while they
    /// wait.
    void move(const RowMove& job, Stream& stream) const override {
        // A copy has 1.5 MiB in flight, enough for 450 GB/s at a latency of 3 us.
        const std::int64_t most_blocks = job.source != nullptr ? 24 : 1024;
        const auto blocks = static_cast<unsigned>(std::min(ceil_div(job.rows, row_move_warps), most_blocks));
        const bool is_aligned =
            (reinterpret_cast<std::uintptr_t>(job.source) | reinterpret_cast<std::uintptr_t>(job.target) |
             static_cast<std::uintptr_t>(job.row_bytes)) %
                sizeof(uint4) ==
            0;
        const cudaLaunchConfig_t config{
            dim3(blocks), dim3(row_move_warps * warp_size), 0, cuda_handle(stream), nullptr, 0};
        const CurrentGpu current(stream.device());
        check_cuda(cudaLaunchKernelEx(
                       &config, is_aligned ? row_move_kernel<uint4> : row_move_kernel<std::uint16_t>, job),
                   "moving tokens", stream.device());
    }

    void compute(const RouterLogits& job, Stream& stream) const override {
        const FewLogits few{.x = MatrixRef(job.x),
                            .weight = MatrixRef(job.weight),
                            .bias = MatrixRef(job.bias),
                            .logits = MatrixRef(job.logits),
                            .tokens = static_cast<int>(job.logits.size(0)),
                            .experts = static_cast<int>(job.logits.size(1)),
                            .features = job.x.size(1)};
        const CurrentGpu current(stream.device());
        check_cuda(launch_early(few.grid(), few.block(), cuda_handle(stream), kernel_for(few), few),
                   "the router", stream.device());
    }
};

template <class... Types, class... Jobs>
cudaError_t load_job_kernels(const std::variant<Jobs...>& /*any*/) {
    return load_kernels(routing_kernel<Jobs>..., routing_kernel<NarrowCombine<Types>>...,
                        routing_kernel<WideCombine<Types>>...);
}

}  // namespace

std::shared_ptr<RoutingKernels> RoutingKernels::for_cuda(const Device& device) {
    const CurrentGpu current(device);
    const OutsideCapture outside;
    check_cuda(load_job_kernels<BFloat16, Float16, float>(RoutingJob()), "loading kernels", device);
    check_cuda(load_few_logits_kernels(), "loading kernels", device);
    check_cuda(load_kernels(row_move_kernel<uint4>, row_move_kernel<std::uint16_t>), "loading kernels",
               device);
    return std::make_shared<CudaRoutingKernels>();
}

}  // namespace weft::detail

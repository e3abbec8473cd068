// Norms on the GPU. Where a team can hold its row, each kernel reads and writes every matrix once.

#include <utility>

#include <weft/cuda_interop.hpp>

#include "cuda/cuda_support.hpp"
#include "cuda/launch.cuh"
#include "kernels/column_sums/bias_gradient_sums.hpp"
#include "kernels/column_sums/kernels.hpp"
#include "kernels/norm/backward_kernel.cuh"
#include "kernels/norm/kernels.hpp"
#include "kernels/norm/narrow_team.cuh"
#include "kernels/norm/quantized_rows.cuh"
#include "kernels/norm/row_norm.cuh"

namespace weft::detail {
namespace {

/// An H100's. It is not the device's own, so that the order of the gradients' sums is the same on every GPU.
constexpr std::int64_t assumed_sms = 132;
constexpr int fewest_block_warps = 4;

/// Two blocks' worth of registers keep enough loads in flight. Wider values do so with one, and narrow rows
/// take three.
template <class T>
constexpr int forward_blocks = is_half<T> ? 2 : 1;
template <class T>
constexpr int forward_blocks<Narrow<T>> = forward_blocks<T> + 1;

template <class T>
__global__ void __launch_bounds__(most_row_threads, forward_blocks<T>)
    norm_forward_kernel(const __grid_constant__ NormTerms terms, const __grid_constant__ NormedSum job,
                        TeamSize size) {
    __shared__ RowSumSlots slots;
    RowTeam<T> team(job.columns, size, slots);
    await_previous_kernel();
    run_normed_sum(team, terms, job);
}

template <class T>
__global__ void __launch_bounds__(most_row_threads, is_half<T> ? 2 : 1)
    quantizing_norm_kernel(const __grid_constant__ NormTerms terms, const __grid_constant__ NormedSum job,
                           TeamSize size, const __grid_constant__ InputQuantization quantized) {
    __shared__ RowSumSlots slots;
    RowTeam<T> team(job.columns, size, slots);
    await_previous_kernel();
    run_normed_sum(team, terms, job, RowQuantizer<T>(quantized, size.warps));
}

bool is_narrow(std::int64_t columns) {
    return columns <= chunk_columns;
}

/// How blocks share out rows. It follows from the shape and the type alone.
struct Teams {
    Teams(std::int64_t columns, DType dtype, std::int64_t rows_per_sm = most_row_warps)
        : size(is_narrow(columns) ? narrow_team_threads(columns)
                                  : row_warps(columns, dtype, rows_per_sm) * chunk_packets),
          per_block(std::max(fewest_block_warps * chunk_packets / size.threads, 1)) {}

    dim3 block() const { return {static_cast<unsigned>(per_block * size.threads)}; }

    TeamSize size;
    int per_block;
};

/// As visit_row_type, but with Narrow<T> for such rows.
template <class Visitor>
auto visit_team_type(DType dtype, DType working, std::int64_t columns, bool aligned, const Visitor& visitor) {
    return visit_row_type(dtype, working, columns, aligned, [&](auto type) {
        return is_narrow(columns) ? visitor(Narrow<decltype(type)>{}) : visitor(type);
    });
}

/// What the backward kernel may take for its running sums.
int most_shared_bytes(const Device& device) {
    return gpu_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) -
           static_cast<int>(sizeof(RowSumSlots));
}

/// Calls `visitor(T{})` with the type that forward's teams hold.
template <class Visitor>
auto visit_forward_type(const NormTerms& terms, const NormedSum& job, const Visitor& visitor) {
    bool aligned = is_aligned(job);
    for (int term = 0; term < terms.count; ++term) {
        aligned = aligned && terms[term].aligned_rows;
    }
    return visit_team_type(job.sum_type(terms[0]), job.norm.normed.dtype, job.columns, aligned, visitor);
}

template <class Kernel, class... More>
void launch_forward(Kernel* kernel, const NormTerms& terms, const NormedSum& job, Stream& stream,
                    const More&... more) {
    const CurrentGpu current(stream.device());
    const Teams teams(job.columns, job.sum_type(terms[0]), ceil_div(job.rows, assumed_sms));
    // A block of narrow rows is over too soon to be worth starting for each.
    const std::int64_t most_blocks = is_narrow(job.columns) ? 48 * assumed_sms : 1 << 24;
    const std::int64_t blocks = std::min(ceil_div(job.rows, teams.per_block), most_blocks);
    check_cuda(launch_early(dim3(static_cast<unsigned>(blocks)), teams.block(), cuda_handle(stream), kernel,
                            terms, job, teams.size, more...),
               "the norm", stream.device());
}

class CudaNormKernels final : public NormKernels {
public:
    void forward(const NormTerms& terms, const NormedSum& job, Stream& stream) const override {
        launch_forward(
            visit_forward_type(terms, job, [](auto type) { return &norm_forward_kernel<decltype(type)>; }),
            terms, job, stream);
    }

    bool forward_and_quantize(const NormTerms& terms, const NormedSum& job,
                              const InputQuantization& quantized, Stream& stream) const override {
        // A kernel of its own spreads the blocks of a few rows over more SMs, which is as fast.
        constexpr std::int64_t most_few_rows = 512;
        if (input_block(quantized.scaling) != 0 && job.rows <= most_few_rows) {
            return false;
        }
        return visit_forward_type(terms, job, [&](auto type) {
            using T = decltype(type);
            constexpr bool has_kernel = is_half<T> || std::is_same_v<T, Mixed>;
            if constexpr (has_kernel) {
                launch_forward(quantizing_norm_kernel<T>, terms, job, stream, quantized);
            }
            return has_kernel;
        });
    }

    void backward(const NormBackward& job, const TensorView& gradients, Stream& stream) const override {
        const CurrentGpu current(stream.device());
        const bool aligned =
            are_aligned({job.x, job.d_normed, job.residual_gradient, job.d_sum, job.d_x, job.norm.weight});
        // One wave of teams, with rows shared out evenly.
        const Teams teams(job.columns, job.x.dtype);
        const std::int64_t threads_per_sm = (is_narrow(job.columns) ? 2 : 1) * most_row_threads;
        const std::int64_t rows_per_team =
            ceil_div(job.rows, assumed_sms * threads_per_sm / teams.size.threads);
        const std::int64_t blocks = ceil_div(job.rows, rows_per_team * teams.per_block);

        TeamSums sums{.data = nullptr,
                      .stride = ceil_div(job.columns, packet_size) * packet_size,
                      .count = static_cast<int>(gradients.size(0)),
                      .packets = static_cast<int>(ceil_div(job.columns, teams.size.threads * packet_size))};
        const Tensor partials({blocks * teams.per_block, sums.per_team()}, DType::f32, stream);
        sums.data = static_cast<float*>(partials.data());
        const auto kernel_for = [&](bool may_hold_rows) {
            return visit_team_type(
                job.x.dtype, job.d_normed.dtype, job.columns, may_hold_rows, [&](auto type) {
                    const std::size_t floats = RunningSums<decltype(type)>::shared_size(sums);
                    return std::pair(&norm_backward_kernel<decltype(type)>,
                                     teams.block().x * floats * sizeof(float));
                });
        };
        const bool has_room =
            std::cmp_less_equal(kernel_for(aligned).second, most_shared_bytes(stream.device()));
        const auto [kernel, shared_bytes] = kernel_for(aligned && has_room);
        check_cuda(launch_early_sharing(dim3(static_cast<unsigned>(blocks)), teams.block(), shared_bytes,
                                        cuda_handle(stream), kernel, job, sums, teams.size),
                   "the norm's backward", stream.device());
        // Without padding between them, both gradients are one sum.
        const std::int64_t together = sums.stride == job.columns ? sums.count : 1;
        for (std::int64_t sum = 0; sum < sums.count; sum += together) {
            add_up_partials(partials.columns({sum * sums.stride, sum * sums.stride + together * job.columns}),
                            gradients.rows({sum, sum + together}).reshaped({together * job.columns}), stream);
        }
    }
};

template <class... Types>
void load_for(const Device& device) {
    check_cuda(load_kernels(norm_forward_kernel<Types>...), "loading kernels", device);
    for (auto* kernel : {&norm_backward_kernel<Types>...}) {
        check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        most_shared_bytes(device)),
                   "cudaFuncSetAttribute", device);
    }
    check_cuda(load_kernels(norm_backward_kernel<Types>...), "loading kernels", device);
}

}  // namespace

std::shared_ptr<NormKernels> NormKernels::for_cuda(const Device& device) {
    const CurrentGpu current(device);
    const OutsideCapture outside;
    load_for<BFloat16, Float16, float, Mixed, Streamed>(device);
    load_for<Narrow<BFloat16>, Narrow<Float16>, Narrow<float>, Narrow<Mixed>, Narrow<Streamed>>(device);
    check_cuda(load_kernels(quantizing_norm_kernel<BFloat16>, quantizing_norm_kernel<Float16>,
                            quantizing_norm_kernel<Mixed>),
               "loading kernels", device);
    ColumnSumKernels::of(device);
    return std::make_shared<CudaNormKernels>();
}

}  // namespace weft::detail

// Norms on the GPU. Where a team can hold its row, each kernel reads and writes every matrix once.

#include <weft/cuda_interop.hpp>

#include "cuda/cuda_support.hpp"
#include "cuda/launch.cuh"
#include "kernels/column_sums/kernels.hpp"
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

/// Each team's sums over its own rows, for the parameters' gradients.
struct TeamSums {
    __host__ __device__ std::int64_t per_team() const { return count * stride; }

    float* data;          ///< [teams, count, stride]
    std::int64_t stride;  ///< The width, in whole packets.
    int count;            ///< None, the weight's, or also the bias's.
    bool in_shared;       ///< Whether they build up in shared memory.
};

__device__ __forceinline__ void write_floats(float* address, const Packet& values) {
    *reinterpret_cast<PackedAccess<float>::Raw*>(address) = PackedAccess<float>::narrow(values);
}

/// `running` is the team's part of `sums`, or its stand-in in shared memory.
template <class T>
__device__ __forceinline__ void backward_row(RowTeam<T>& team, const NormBackward& job, const TeamSums& sums,
                                             float* running) {
    using Access = RowAccess<T>;
    const TeamRow<T> x(team, job.x);
    const TeamRow<T> d_normed(team, job.d_normed);
    const TeamRow<T> residual(team, job.residual_gradient);
    const auto weighted = [&](Packet values, PacketPosition at) {
        const Packet weights = Access::read_vector(job.norm.weight, at);
#pragma unroll
        for (int i = 0; i < packet_size; ++i) {
            values[i] = __fmul_rn(values[i], job.norm.factor(weights[i]));
        }
        return values;
    };

    // The row is at hand, so its statistics cost less to find again than to save.
    RowStatistics statistics{.mean = row_mean(team, x, job.norm)};
    const std::array<float, 3> means = team.template means<3>([&](int k, PacketPosition at) {
        const Packet values = centered(x.get(k, at), statistics.mean, at);
        const Packet g = weighted(d_normed.get(k, at), at);
        return std::array<float, 3>{dot(values, values), dot(values, g), sum_of(g)};
    });
    statistics.set_scale(means[0], job.norm.epsilon);
    const RowGradient gradient{job.norm.centers ? means[2] : 0, means[1] * statistics.scale,
                               statistics.scale};

    team.for_each_packet([&](int k, PacketPosition at) {
        const Packet dy = d_normed.get(k, at);
        Packet standardized = x.get(k, at);
#pragma unroll
        for (float& value : standardized) {
            value = statistics.standardized(value);
        }
        if (job.d_sum || job.d_x) {
            Packet values = weighted(dy, at);
            const Packet addends = job.residual_gradient ? residual.get(k, at) : Packet{};
#pragma unroll
            for (int i = 0; i < packet_size; ++i) {
                values[i] = __fadd_rn(gradient.at(standardized[i], values[i]), addends[i]);
            }
            if (job.d_sum) {
                Access::store(job.d_sum, at, values);
            }
            if (job.d_x) {
                Access::store(job.d_x, at, values);
            }
        }
        if (sums.count > 0) {
            Packet weight_sums = read_floats(running + at.column);
#pragma unroll
            for (int i = 0; i < packet_size; ++i) {
                weight_sums[i] = fmaf(dy[i], standardized[i], weight_sums[i]);
            }
            write_floats(running + at.column, weight_sums);
        }
        if (sums.count > 1) {
            Packet bias_sums = read_floats(running + sums.stride + at.column);
            add_to(bias_sums, dy);
            write_floats(running + sums.stride + at.column, bias_sums);
        }
    });
}

/// A thread keeps to the same columns, so the running sums need no barrier.
template <class T>
__global__ void __launch_bounds__(most_row_threads, RowTeam<T>::holds_rows&& RowTeam<T>::held == 1 ? 2 : 1)
    norm_backward_kernel(const __grid_constant__ NormBackward job, const __grid_constant__ TeamSums sums,
                         TeamSize size) {
    __shared__ RowSumSlots slots;
    extern __shared__ float4 shared_sums[];
    RowTeam<T> team(job.columns, size, slots);
    float* const result = sums.data + (team.first_row() + team.place_in_block()) * sums.per_team();
    float* const running =
        sums.in_shared ? reinterpret_cast<float*>(shared_sums) + team.place_in_block() * sums.per_team()
                       : result;
    const auto for_each_sum = [&](const auto& visit) {
#pragma unroll 1
        for (int sum = 0; sum < sums.count; ++sum) {
            team.for_each_packet([&](int, PacketPosition at) { visit(sum * sums.stride + at.column); });
        }
    };

    await_previous_kernel();
    for_each_sum([&](std::int64_t place) { write_floats(running + place, {}); });
    team.for_each_row(job.rows, [&] { backward_row(team, job, sums, running); });
    if (sums.in_shared) {
        for_each_sum([&](std::int64_t place) { write_floats(result + place, read_floats(running + place)); });
    }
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
        auto* kernel = visit_team_type(job.x.dtype, job.d_normed.dtype, job.columns, aligned,
                                       [](auto type) { return &norm_backward_kernel<decltype(type)>; });
        // One wave of teams, with rows shared out evenly.
        const Teams teams(job.columns, job.x.dtype);
        const std::int64_t threads_per_sm = (is_narrow(job.columns) ? 2 : 1) * most_row_threads;
        const std::int64_t rows_per_team =
            ceil_div(job.rows, assumed_sms * threads_per_sm / teams.size.threads);
        const std::int64_t blocks = ceil_div(job.rows, rows_per_team * teams.per_block);

        TeamSums sums{.data = nullptr,
                      .stride = ceil_div(job.columns, packet_size) * packet_size,
                      .count = static_cast<int>(gradients.size(0)),
                      .in_shared = false};
        const Tensor partials({blocks * teams.per_block, sums.per_team()}, DType::f32, stream);
        const std::int64_t bytes = teams.per_block * sums.per_team() * size_of(DType::f32);
        sums.data = static_cast<float*>(partials.data());
        sums.in_shared = bytes <= most_shared_bytes(stream.device());
        check_cuda(launch_early_sharing(dim3(static_cast<unsigned>(blocks)), teams.block(),
                                        static_cast<std::size_t>(sums.in_shared ? bytes : 0),
                                        cuda_handle(stream), kernel, job, sums, teams.size),
                   "the norm's backward", stream.device());
        // Without padding between them, both gradients are one sum.
        const std::int64_t together = sums.stride == job.columns ? sums.count : 1;
        for (std::int64_t sum = 0; sum < sums.count; sum += together) {
            column_sums({partials.columns({sum * sums.stride, sum * sums.stride + together * job.columns}),
                         gradients.rows({sum, sum + together}).reshaped({together * job.columns}), false},
                        stream);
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

#pragma once

// A NormBackward by blocks of RowTeams.

#include "cuda/launch.cuh"
#include "kernels/norm/kernels.hpp"
#include "kernels/norm/row_team.cuh"

namespace weft::detail {

/// Each team's sums over its own rows, for the parameters' gradients.
struct TeamSums {
    __host__ __device__ std::int64_t per_team() const { return count * stride; }

    float* data;          ///< [teams, count, stride]
    std::int64_t stride;  ///< The width, in whole packets.
    int count;            ///< None, the weight's, or also the bias's.
    int packets;          ///< The most that a thread has of one row.
};

/// A thread's part of the TeamSums while they build up. It keeps to the same columns, so they need no
/// barrier. Where the team holds rows, they are in shared memory until the end.
template <class T>
class RunningSums {
public:
    /// Of a thread, in floats. The padding spreads a warp's accesses over the banks.
    static constexpr __host__ __device__ int shared_size(const TeamSums& sums) {
        return RowTeam<T>::holds_rows ? sums.count * sums.packets * packet_size + 4 : 0;
    }

    __device__ __forceinline__ RunningSums(const RowTeam<T>& team, const TeamSums& sums, float* shared)
        : team_(team), sums_(sums), shared_(shared + threadIdx.x * shared_size(sums)) {
        for_each_sum([&](int sum, int k, PacketPosition at) { write(running(sum, k, at), {}); });
    }

    /// Calls change(packet), if there is such a sum.
    template <class Change>
    __device__ __forceinline__ void update(int sum, int k, PacketPosition at, const Change& change) const {
        if (sum < sums_.count) {
            Packet values = read_floats(running(sum, k, at));
            change(values);
            write(running(sum, k, at), values);
        }
    }

    __device__ __forceinline__ void finish() const {
        if constexpr (RowTeam<T>::holds_rows) {
            for_each_sum([&](int sum, int k, PacketPosition at) {
                write(result(sum, at), read_floats(running(sum, k, at)));
            });
        }
    }

private:
    static __device__ __forceinline__ void write(float* address, const Packet& values) {
        *reinterpret_cast<PackedAccess<float>::Raw*>(address) = PackedAccess<float>::narrow(values);
    }

    template <class Visit>
    __device__ __forceinline__ void for_each_sum(const Visit& visit) const {
#pragma unroll 1
        for (int sum = 0; sum < sums_.count; ++sum) {
            team_.for_each_packet([&](int k, PacketPosition at) { visit(sum, k, at); });
        }
    }

    __device__ __forceinline__ float* result(int sum, PacketPosition at) const {
        return sums_.data + (team_.first_row() + team_.place_in_block()) * sums_.per_team() +
               sum * sums_.stride + at.column;
    }

    __device__ __forceinline__ float* running(int sum, int k, PacketPosition at) const {
        return RowTeam<T>::holds_rows ? shared_ + (sum * sums_.packets + k) * packet_size : result(sum, at);
    }

    const RowTeam<T>& team_;
    const TeamSums& sums_;
    float* shared_;
};

/// What multiplies a thread's columns. They stay in registers if its rows do.
template <class T>
class TeamFactors {
public:
    __device__ __forceinline__ TeamFactors(const RowTeam<T>& team, const NormRef& norm) : norm_(norm) {
        if constexpr (RowTeam<T>::holds_rows) {
            team.for_each_packet([&](int k, PacketPosition at) { held_[k] = read(at); });
        }
    }

    __device__ __forceinline__ Packet times(Packet values, int k, PacketPosition at) const {
        const Packet factors = RowTeam<T>::holds_rows ? held_[k] : read(at);
#pragma unroll
        for (int i = 0; i < packet_size; ++i) {
            values[i] = __fmul_rn(values[i], factors[i]);
        }
        return values;
    }

private:
    __device__ __forceinline__ Packet read(PacketPosition at) const {
        Packet factors = RowAccess<T>::read_vector(norm_.weight, at);
#pragma unroll
        for (float& factor : factors) {
            factor = norm_.factor(factor);
        }
        return factors;
    }

    const NormRef& norm_;
    std::array<Packet, RowTeam<T>::held> held_{};
};

template <class T>
__device__ __forceinline__ void backward_row(RowTeam<T>& team, const NormBackward& job,
                                             const TeamFactors<T>& factors, const RunningSums<T>& sums) {
    using Access = RowAccess<T>;
    const TeamRow<T> x(team, job.x);
    const TeamRow<T> d_normed(team, job.d_normed);
    const TeamRow<T> residual(team, job.residual_gradient);

    // The row is at hand, so its statistics cost less to find again than to save.
    RowStatistics statistics;
    if (job.norm.centers) {
        statistics.mean = team.template means_by_thread<1>(
            [&](int k, PacketPosition at) { return std::array<float, 1>{sum_of(x.get(k, at))}; })[0];
    }
    const std::array<float, 3> means = team.template means_by_thread<3>([&](int k, PacketPosition at) {
        const Packet values = centered(x.get(k, at), statistics.mean, at);
        const Packet g = factors.times(d_normed.get(k, at), k, at);
        return std::array<float, 3>{dot(values, values), dot(values, g), sum_of(g)};
    });
    statistics.set_scale(means[0], job.norm.epsilon);
    team.prefetch_next(job.x, job.rows);
    team.prefetch_next(job.d_normed, job.rows);
    team.prefetch_next(job.residual_gradient, job.rows);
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
            Packet values = factors.times(dy, k, at);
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
        sums.update(0, k, at, [&](Packet& of_weight) {
#pragma unroll
            for (int i = 0; i < packet_size; ++i) {
                of_weight[i] = fmaf(dy[i], standardized[i], of_weight[i]);
            }
        });
        sums.update(1, k, at, [&](Packet& of_bias) { add_to(of_bias, dy); });
    });
}

template <class T>
__global__ void __launch_bounds__(most_row_threads, RowTeam<T>::holds_rows&& RowTeam<T>::held == 1 ? 2 : 1)
    norm_backward_kernel(const __grid_constant__ NormBackward job, const __grid_constant__ TeamSums sums,
                         TeamSize size) {
    __shared__ RowSumSlots slots;
    extern __shared__ float4 shared_sums[];
    RowTeam<T> team(job.columns, size, slots);
    await_previous_kernel();
    const RunningSums<T> running(team, sums, reinterpret_cast<float*>(shared_sums));
    const TeamFactors<T> factors(team, job.norm);
    team.for_each_row(job.rows, [&] { backward_row(team, job, factors, running); });
    running.finish();
}

}  // namespace weft::detail

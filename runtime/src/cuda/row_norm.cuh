#pragma once

// A NormedSum on the GPU, for any kernel whose blocks are made of RowTeams.

#include "cuda/row_team.cuh"
#include "row_norm.hpp"

namespace weft::detail {

/// Whether all but the terms have aligned rows.
inline bool is_aligned(const NormedSum& job) {
    return are_aligned({job.bias, job.residual, job.total, job.norm.weight, job.norm.bias, job.norm.normed});
}

/// A norm's weight. A kernel with registers to spare, but no other blocks to hide a load behind, may hold it.
template <class T>
class NormWeight {
public:
    __device__ __forceinline__ NormWeight(const RowTeam<T>& team, const NormRef& norm, bool may_hold)
        : weight_(norm.weight),
          is_held_(RowTeam<T>::holds_rows && may_hold && norm.weight.dtype == norm.normed.dtype),
          held_(team, is_held_ ? norm.weight : MatrixRef()) {}

    __device__ __forceinline__ Packet get(int k, PacketPosition at) const {
        return is_held_ ? held_.get(k, at) : RowAccess<T>::read_vector(weight_, at);
    }

private:
    const MatrixRef& weight_;
    bool is_held_;
    TeamRow<T> held_;
};

__device__ __forceinline__ float sum_of(const Packet& values) {
    float sum = 0;
#pragma unroll
    for (const float value : values) {
        sum += value;
    }
    return sum;
}

/// RowStatistics::mean.
template <class T>
__device__ __forceinline__ float row_mean(RowTeam<T>& team, const TeamRow<T>& x, const NormRef& norm) {
    if (!norm.centers) {
        return 0;
    }
    return team.template means<1>(
        [&](int k, PacketPosition at) { return std::array<float, 1>{sum_of(x.get(k, at))}; })[0];
}

/// The sum of the products of two packets.
__device__ __forceinline__ float dot(const Packet& first, const Packet& second) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < packet_size; ++i) {
        sum = fmaf(first[i], second[i], sum);
    }
    return sum;
}

/// Values past the end of the row stay 0.
__device__ __forceinline__ Packet centered(Packet values, float mean, PacketPosition at) {
#pragma unroll
    for (int i = 0; i < packet_size; ++i) {
        values[i] = i < at.count ? values[i] - mean : 0.0F;
    }
    return values;
}

/// Adds all terms but the first, a few loads at a time.
template <class T, class Terms>
__device__ __forceinline__ void add_later_terms(Packet& sum, const Terms& terms, PacketPosition at) {
    using Access = RowAccess<T>;
    constexpr int batch = RowTeam<T>::holds_rows ? Terms::loads_in_flight : 1;
#pragma unroll 1
    for (int first = 1; first < terms.count; first += batch) {
        std::array<typename Access::Raw, batch> loaded{};
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            if (i == 0 || first + i < terms.count) {
                loaded[i] = Access::load(terms[first + i], at);
            }
        }
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            if (i == 0 || first + i < terms.count) {
                add_to(sum, Access::widen(loaded[i]));
            }
        }
    }
}

/// This block's share of the job. Terms has a `count`, an operator[] that gives a MatrixRef, and the number
/// of `loads_in_flight` that its kernel has registers for.
template <class T, class Terms>
__device__ __forceinline__ void run_normed_sum(RowTeam<T>& team, const Terms& terms, const NormedSum& job,
                                               const NormWeight<T>& weight) {
    using Access = RowAccess<T>;
    const NormRef& norm = job.norm;
    team.for_each_row(job.rows, [&] {
        TeamRow<T> x(team, terms[0]);
        const TeamRow<T> residual(team, job.residual);
        const auto sum_at = [&](int k, PacketPosition at) {
            Packet sum = x.get(k, at);
            add_later_terms<T>(sum, terms, at);
            if (job.bias) {
                add_to(sum, Access::read_vector(job.bias, at));
            }
            if (job.residual) {
                add_to(sum, residual.get(k, at));
            }
            return sum;
        };
        if (terms.count > 1 || job.bias || job.residual || job.total) {
            x.replace(team, sum_at, job.total, norm.normed);
        }

        RowStatistics statistics{.mean = row_mean(team, x, norm)};
        const auto squares = [&](int k, PacketPosition at) {
            const Packet values = centered(x.get(k, at), statistics.mean, at);
            return std::array<float, 1>{dot(values, values)};
        };
        statistics.set_scale(team.template means<1>(squares)[0], norm.epsilon);

        team.for_each_packet([&](int k, PacketPosition at) {
            const Packet weights = weight.get(k, at);
            const Packet biases = norm.bias ? Access::read_vector(norm.bias, at) : Packet{};
            Packet values = x.get(k, at);
#pragma unroll
            for (int i = 0; i < packet_size; ++i) {
                values[i] = statistics.normed(values[i], weights[i], biases[i]);
            }
            Access::store(norm.normed, at, values);
        });
    });
}

}  // namespace weft::detail

#pragma once

// A NormedSum by a block of RowTeams.

#include "kernels/norm/kernels.hpp"
#include "kernels/norm/row_team.cuh"

namespace weft::detail {

/// Whether all but the terms have aligned rows.
inline bool is_aligned(const NormedSum& job) {
    return are_aligned({job.bias, job.residual, job.total, job.norm.weight, job.norm.bias, job.norm.normed});
}

/// Adds all terms but the first, a few loads at a time.
template <class T>
__device__ __forceinline__ void add_later_terms(Packet& sum, const NormTerms& terms, PacketPosition at) {
    using Access = RowAccess<T>;
    constexpr int batch = RowTeam<T>::holds_rows ? 2 : 1;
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

/// Stands for a RowQuantizer where nothing reads the output.
struct NoRowReader {
    __device__ void take(int /*k*/, const Packet& /*normed*/) {}
    template <class Team>
    __device__ void finish_row(const Team& /*team*/) {}
};

/// This block's share of the job.
template <class T, class Reader = NoRowReader>
__device__ __forceinline__ void run_normed_sum(RowTeam<T>& team, const NormTerms& terms, const NormedSum& job,
                                               Reader reader = {}) {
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

        const auto values = [&](int k, PacketPosition at) {
            return std::array<float, 1>{sum_of(x.get(k, at))};
        };
        RowStatistics statistics{.mean = norm.centers ? team.template means<1>(values)[0] : 0};
        const auto squares = [&](int k, PacketPosition at) {
            const Packet deviations = centered(x.get(k, at), statistics.mean, at);
            return std::array<float, 1>{dot(deviations, deviations)};
        };
        statistics.set_scale(team.template means<1>(squares)[0], norm.epsilon);

        team.for_each_packet([&](int k, PacketPosition at) {
            const Packet weights = Access::read_vector(norm.weight, at);
            const Packet biases = norm.bias ? Access::read_vector(norm.bias, at) : Packet{};
            const Packet normed = normed_packet(norm, statistics, x.get(k, at), weights, biases);
            Access::store(norm.normed, at, normed);
            reader.take(k, normed);
        });
        reader.finish_row(team);
    });
}

}  // namespace weft::detail

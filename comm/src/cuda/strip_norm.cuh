#pragma once

// The norm inside the small all-reduce. A row stays spread over warps and blocks, which trade only their
// chunks' sums. Each sum is one word with the call's tag beside it, so that it needs no fence and no flag.
//
// A rank's table serves every call. Other ranks write to it only in two shots, after their first meeting with
// this one, and so after it has finished the call before.

#include "cuda/warp_team.cuh"

namespace weft::detail {

__device__ __forceinline__ uint2 load_sum_and_tag(const std::uint64_t* word) {
    std::uint64_t bits = 0;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(bits) : "l"(word) : "memory");
    return bits_as<uint2>(bits);
}

/// Out of line, since the usual path pays for all code that it jumps over.
inline __device__ __noinline__ float await_late_sum(const std::uint64_t* word, std::uint32_t tag,
                                                    Control* own, WaitLimit limit) {
    volatile std::uint32_t& gave_up = own->gave_up_on_sums;
    uint2 seen{};
    if (gave_up == 0 && !await([&] { return (seen = load_sum_and_tag(word)).y == tag; }, word, tag, limit)) {
        gave_up = 1;
    }
    return __uint_as_float(seen.x);
}

__device__ __forceinline__ float await_sum(const std::uint64_t* word, std::uint32_t tag, Control* own,
                                           const WaitLimit& limit) {
    constexpr int quick_tries = 32;
#pragma unroll 1
    for (int tries = 0; tries < quick_tries; ++tries) {
        if (const uint2 seen = load_sum_and_tag(word); seen.y == tag) {
            return __uint_as_float(seen.x);
        }
    }
    return await_late_sum(word, tag, own, limit);
}

/// A SmallReducer's Norm. All the lanes of a warp call it together. A warp notes all its totals before any
/// deviations, and all of those before it finds a scale, so no wait is part of a cycle.
template <class Team, bool Centers>
class StripNorm {
public:
    using Stored = typename Team::Stored;

    static constexpr bool centers = Centers;

    /// The tag is odd, so a cleared word never has it.
    __device__ __forceinline__ StripNorm(const Team& team, std::uint32_t last_epoch)
        : team_(team), job_(team.job), layout_(team.job.layout), tag_(last_epoch + 1) {}

    /// Starts loading the strip's parameters, unless the last strip had the same.
    __device__ __forceinline__ void prepare(const Strip& strip) {
        if (strip.column == held_column_) {
            return;
        }
        held_column_ = strip.column;
        const auto hold = [&](const MatrixRef& vector) {
            return Team::load(vector, {0, strip.column, is_held(vector) ? strip.columns : 0});
        };
        weights_ = hold(job_.norm.weight);
        if constexpr (centers) {
            biases_ = hold(job_.norm.bias);
        }
    }

    __device__ __forceinline__ void note_totals(const Strip& strip, const Stored& totals) const {
        ChunkSums sums;
#pragma unroll
        for (int k = 0; k < Team::chunks; ++k) {
            const Packet values = Access::widen(totals[k]);
            sums[k] = centers ? sum_of(values) : dot(values, values);
        }
        publish(strip, centers ? layout_.chunks : 0, sums);
    }

    /// Only if the norm centers. Waits for the totals of the strip's row.
    __device__ __forceinline__ void note_deviations(const Strip& strip, const Stored& totals) {
        find_mean(strip.row);
        ChunkSums sums{};
        Team::for_each_packet(strip, [&](int k, PacketPosition at) {
            const Packet values = centered(Access::widen(totals[k]), statistics_.mean, at);
            sums[k] = dot(values, values);
        });
        publish(strip, 0, sums);
    }

    /// Waits for all that is noted of the strip's row.
    __device__ __forceinline__ void find_scale(const Strip& strip) {
        prepare(strip);
        if constexpr (centers) {
            find_mean(strip.row);
        }
        statistics_.set_scale(mean_of_words(strip.row * layout_.chunks_per_row), job_.norm.epsilon);
    }

    /// After find_scale().
    __device__ __forceinline__ void store_normed(const Strip& strip, const Stored& totals) const {
        const NormRef& norm = job_.norm;
        Stored normed{};
        const auto apply = [&](int k, const Packet& weights, const Packet& biases) {
            normed[k] =
                Access::round(normed_packet(norm, statistics_, Access::widen(totals[k]), weights, biases),
                              job_.partial.dtype);
        };
        if (is_held(norm.weight) && (!norm.bias || (centers && is_held(norm.bias)))) {
#pragma unroll
            for (int k = 0; k < Team::chunks; ++k) {
                apply(k, Access::widen(weights_[k]), Access::widen(biases_[k]));
            }
            Team::store(norm.normed, strip, normed);
            return;
        }
        Team::for_each_packet(strip, [&](int k, PacketPosition at) {
            apply(k, Access::read_vector(norm.weight, at),
                  norm.bias ? Access::read_vector(norm.bias, at) : Packet{});
        });
        Team::store(norm.normed, strip, normed);
    }

private:
    using Access = typename Team::Access;
    using ChunkSums = std::array<float, Team::chunks>;  ///< Over a lane's packets.

    /// Others are read when they are used.
    __device__ __forceinline__ bool is_held(const MatrixRef& vector) const {
        return sizeof(Stored) <= 64 && vector && vector.dtype == job_.partial.dtype;
    }

    /// Lane l stores the sum of chunk l % chunks, in two shots to every rank from l / chunks on in turn.
    __device__ __forceinline__ void publish(const Strip& strip, int first_word, const ChunkSums& sums) const {
        const int chunk = chunk_lane() % Team::chunks;
        float sum = 0;
#pragma unroll
        for (int k = 0; k < Team::chunks; ++k) {
            const float over_lanes = sum_over_lanes(sums[k]);
            sum = k == chunk ? over_lanes : sum;
        }
        const int word =
            first_word + strip.row * layout_.chunks_per_row + strip.column / chunk_columns + chunk;
        const std::uint64_t tagged = std::uint64_t{tag_} << 32 | __float_as_uint(sum);
        const int first = layout_.two_shots ? 0 : job_.rank;
        const int end =
            chunk * chunk_columns >= strip.columns ? 0 : (layout_.two_shots ? job_.size : first + 1);
#pragma unroll 1
        for (int to = first + chunk_lane() / Team::chunks; to < end; to += chunk_packets / Team::chunks) {
            asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(&job_.controls[to]->chunk_sums[word]),
                         "l"(tagged)
                         : "memory");
        }
    }

    __device__ __forceinline__ void find_mean(int row) {
        if (row != row_of_mean_) {
            row_of_mean_ = row;
            statistics_.mean = mean_of_words(layout_.chunks + row * layout_.chunks_per_row);
        }
    }

    __device__ __forceinline__ float mean_of_words(int first) const {
        Control* const own = job_.controls[job_.rank];
        const std::uint64_t* words = &own->chunk_sums[first];
        float sum = 0;
#pragma unroll 1
        for (int chunk = chunk_lane(); chunk < layout_.chunks_per_row; chunk += chunk_packets) {
            sum += await_sum(&words[chunk], tag_, own, team_.limit);
        }
        return sum_over_lanes(sum) / static_cast<float>(job_.columns);
    }

    const Team& team_;
    const SmallAllReduce& job_;
    const StripLayout& layout_;
    std::uint32_t tag_;
    Stored weights_{};
    Stored biases_{};
    int held_column_ = -1;
    RowStatistics statistics_{};
    int row_of_mean_ = -1;
};

/// Clears one word that the call leaves unused, so that none lasts until its tag comes round again.
__device__ __forceinline__ void age_chunk_sums(const SmallAllReduce& job, std::uint32_t last_epoch) {
    auto& words = job.controls[job.rank]->chunk_sums;
    const int used = job.norm ? (job.norm.centers ? 2 : 1) * job.layout.chunks : 0;
    if (const auto word = static_cast<int>(last_epoch / 2 % words.size()); word >= used) {
        words[word] = 0;
    }
}

}  // namespace weft::detail

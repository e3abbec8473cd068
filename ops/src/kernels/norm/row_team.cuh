#pragma once

// How a block's threads share out rows, and add along them. A team's warps take a row's chunks in turn.

#include <array>
#include <cstdint>
#include <type_traits>

#include "kernels/norm/mixed_rows.cuh"
#include "kernels/support/packet_access.cuh"

namespace weft::detail {

constexpr int most_row_warps = 16;
constexpr int most_row_threads = most_row_warps * chunk_packets;
/// What a thread keeps in registers of each matrix.
constexpr int held_bytes = 64;

inline std::int64_t columns_held_by_warp(DType dtype) {
    return chunk_packets * held_bytes / size_of(dtype);
}

/// The warps of a team: enough to hold a row, and more while an SM's few rows leave some idle.
inline int row_warps(std::int64_t columns, DType dtype, std::int64_t rows_per_sm = most_row_warps) {
    int warps = 1;
    while (warps < most_row_warps &&
           (warps * columns_held_by_warp(dtype) < columns ||
            (warps * chunk_columns < columns && 2 * warps * rows_per_sm <= most_row_warps))) {
        warps *= 2;
    }
    return warps;
}

/// Calls `visitor(T{})` with the element type if a team can hold such rows, and otherwise with Streamed.
/// `dtype` is that of the sum, and `working` that of its norm.
template <class Visitor>
auto visit_row_type(DType dtype, DType working, std::int64_t columns, bool aligned, const Visitor& visitor) {
    const bool fits = aligned && columns <= most_row_warps * columns_held_by_warp(dtype);
    if (fits && dtype != working && columns % packet_size == 0) {
        return visitor(Mixed{});
    }
    return visit_packet_type(dtype, columns, fits, visitor);
}

/// Shared memory for a block's sums. They alternate between two halves, so each takes one barrier.
struct RowSumSlots {
    static constexpr int most_sums = 3;
    float sums[2][most_row_warps / 2][most_sums][chunk_packets];
};

/// A power of two. A kernel that worked out the warps itself would spend a register on them.
struct TeamSize {
    explicit TeamSize(int thread_count) : threads(thread_count), warps(thread_count / chunk_packets) {}

    int threads;
    int warps;
};

/// How many whole teams of that size, a power of two, the threads make.
inline __device__ int in_teams(unsigned threads, int team_threads) {
    return static_cast<int>(threads) >> (__ffs(team_threads) - 1);
}

/// One thread of a team. A block has whole teams.
template <class T>
class RowTeam {
public:
    static constexpr bool holds_rows = !std::is_same_v<T, Streamed>;
    /// Packets per thread.
    static constexpr int held = holds_rows ? held_bytes / packet_size / sizeof(T) : 0;

    __device__ RowTeam(std::int64_t columns, TeamSize size, RowSumSlots& slots)
        : slots_(slots),
          columns_(static_cast<Column>(columns)),
          warps_(size.warps),
          team_(in_teams(threadIdx.x, size.threads)),
          teams_(in_teams(blockDim.x, size.threads)),
          warp_(static_cast<int>(threadIdx.x / chunk_packets) & (warps_ - 1)),
          width_(columns_) {}

    __device__ int place_in_block() const { return team_; }
    /// The first row of the block's first team.
    __device__ std::int64_t first_row() const { return std::int64_t{blockIdx.x} * teams_; }

    /// Calls visit() for each of the team's rows. Past the last one it goes on with empty rows, for the sake
    /// of the other teams' barriers.
    template <class Visit>
    __device__ __forceinline__ void for_each_row(std::int64_t rows, const Visit& visit) {
        for (row_ = first_row() + team_; row_ - team_ < rows; row_ += gridDim.x * teams_) {
            width_ = row_ < rows ? columns_ : 0;
            visit();
        }
        width_ = columns_;
    }

    /// Calls visit(k, position) for this thread's k-th packet of the row.
    template <class Visit>
    __device__ __forceinline__ void for_each_packet(const Visit& visit) const {
        for_each_chunk([&](int k, Column column) {
            if (column < width_) {
                visit(k, position(column));
            }
        });
    }

    /// The same with whole warps, as visit(k, position, whether that is inside the row).
    template <class Visit>
    __device__ __forceinline__ void for_each_warp_packet(const Visit& visit) const {
        for_each_chunk([&](int k, Column column) {
            if (column - chunk_lane() * packet_size < width_) {
                visit(k, position(column), column < width_);
            }
        });
    }

    /// Starts bringing the team's next row into L2, if it holds rows. The matrix has `rows`, and may be
    /// absent.
    __device__ __forceinline__ void prefetch_next(const MatrixRef& matrix, std::int64_t rows) const {
        const std::int64_t next = row_ + gridDim.x * teams_;
        const int bytes = matrix.dtype == DType::f32 ? 4 : 2;
        if (holds_rows && matrix && next < rows && warp_ == 0 && chunk_lane() == 0) {
            prefetch_packets(static_cast<const std::byte*>(matrix.data) + next * matrix.row_stride * bytes,
                             static_cast<int>(columns_) * bytes);
        }
    }

    /// The means along the row of N values, whose sums over a packet are packet_sums(k, position).
    template <int N, class PacketSums>
    __device__ __forceinline__ std::array<float, N> means(const PacketSums& packet_sums) {
        static_assert(N <= RowSumSlots::most_sums);
        std::array<float, N> sums{};  // Of the chunks whose numbers equal this lane's, modulo 32.
        for_each_chunk([&](int k, Column column) {
            const auto own = column < width_ ? packet_sums(k, position(column)) : std::array<float, N>{};
            const bool is_own_chunk = (column / chunk_columns & (chunk_packets - 1)) == chunk_lane();
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const float chunk_sum = sum_over_lanes(own[i]);
                sums[i] += is_own_chunk ? chunk_sum : 0.0F;
            }
        });
        return joined<N>(sums);
    }

    /// The same with far fewer shuffles, in an order that depends on the team's size too.
    template <int N, class PacketSums>
    __device__ __forceinline__ std::array<float, N> means_by_thread(const PacketSums& packet_sums) {
        std::array<float, N> sums{};
        for_each_packet([&](int k, PacketPosition at) {
            const std::array<float, N> own = packet_sums(k, at);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                sums[i] += own[i];
            }
        });
#pragma unroll
        for (float& sum : sums) {
            const float of_warp = sum_over_lanes(sum);
            sum = chunk_lane() == warp_ ? of_warp : 0.0F;
        }
        return joined<N>(sums);
    }

private:
    using Column = std::conditional_t<holds_rows, int, std::int64_t>;

    __device__ __forceinline__ PacketPosition position(Column column) const {
        return holds_rows ? PacketPosition{row_, column, packet_size}
                          : PacketGrid{0, width_}.at(row_, column);
    }

    /// With whole warps, so the lane's column may be past the end.
    template <class Visit>
    __device__ __forceinline__ void for_each_chunk(const Visit& visit) const {
        const auto start = [&](int k) { return (Column{k} * warps_ + warp_) * chunk_columns; };
        if constexpr (holds_rows) {
#pragma unroll
            for (int k = 0; k < held; ++k) {
                visit(k, start(k) + chunk_lane() * packet_size);
            }
        } else {
#pragma unroll 1
            for (int k = 0; start(k) < width_; ++k) {
                visit(k, start(k) + chunk_lane() * packet_size);
            }
        }
    }

    /// The means, from sums of which lane l's are in warp l modulo the team's warps.
    template <int N>
    __device__ __forceinline__ std::array<float, N> joined(std::array<float, N> sums) {
        if (warps_ > 1) {
            share<N>(sums);
        }
#pragma unroll
        for (float& sum : sums) {
            sum = sum_over_lanes(sum) / static_cast<float>(columns_);
        }
        return sums;
    }

    /// Gives each lane the sums of the one warp that has them.
    template <int N>
    __device__ __forceinline__ void share(std::array<float, N>& sums) {
        auto& slots = slots_.sums[half_][team_];
        half_ ^= 1;
        if ((chunk_lane() & (warps_ - 1)) == warp_) {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                slots[i][chunk_lane()] = sums[i];
            }
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < N; ++i) {
            sums[i] = slots[i][chunk_lane()];
        }
    }

    RowSumSlots& slots_;
    Column columns_;
    int warps_;
    int team_;
    int teams_;
    int warp_;
    Column width_;  // Of the present row.
    int half_ = 0;
    std::int64_t row_ = 0;
};

/// A thread's packets of the team's present row of a matrix, which may be absent.
template <class T>
class TeamRow {
public:
    /// Starts all the loads.
    __device__ __forceinline__ TeamRow(const RowTeam<T>& team, const MatrixRef& matrix) {
        if (matrix) {
            team.for_each_packet([&](int k, PacketPosition at) { packets_[k] = Access::load(matrix, at); });
        }
    }

    __device__ __forceinline__ Packet get(int k, PacketPosition /*at*/) const {
        return Access::widen(packets_[k]);
    }

    /// Takes the rounded values(k, position), which may read the old ones, and writes them to `copy` if that
    /// is present. It may write them to `scratch` otherwise.
    template <class Values>
    __device__ __forceinline__ void replace(const RowTeam<T>& team, const Values& values,
                                            const MatrixRef& copy, const MatrixRef& /*scratch*/) {
        team.for_each_packet([&](int k, PacketPosition at) { packets_[k] = Access::narrow(values(k, at)); });
        if (copy) {
            team.for_each_packet(
                [&](int k, PacketPosition at) { Access::store_rounded(copy, at, packets_[k]); });
        }
    }

private:
    using Access = RowAccess<T>;

    std::array<typename Access::Raw, RowTeam<T>::held> packets_{};
};

template <class T>
    requires(!RowTeam<T>::holds_rows)
class TeamRow<T> {
public:
    __device__ TeamRow(const RowTeam<T>& /*team*/, const MatrixRef& matrix) : matrix_(matrix) {}

    __device__ __forceinline__ Packet get(int /*k*/, PacketPosition at) const {
        return load_packet(matrix_, at);
    }

    template <class Values>
    __device__ __forceinline__ void replace(const RowTeam<T>& team, const Values& values,
                                            const MatrixRef& copy, const MatrixRef& scratch) {
        const MatrixRef home = copy ? copy : scratch;
        team.for_each_packet([&](int k, PacketPosition at) { store_packet(home, at, values(k, at)); });
        matrix_ = home;
    }

private:
    MatrixRef matrix_;
};

}  // namespace weft::detail

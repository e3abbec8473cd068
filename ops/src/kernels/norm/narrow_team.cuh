#pragma once

// Teams for rows of one chunk at most, such as heads. A warp for each would leave most of its lanes idle.

#include <bit>

#include "kernels/norm/row_team.cuh"

namespace weft::detail {

/// Stands for the element type T of such rows.
template <class T>
struct Narrow {};

template <class T>
struct RowAccess<Narrow<T>> : RowAccess<T> {};

/// The threads of a team: a power of two, with a packet each.
inline int narrow_team_threads(std::int64_t columns) {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(columns, packet_size))));
}

/// As a RowTeam, within one warp. Its sums leave out only the zeros of that one's, and so have the same bits.
template <class T>
class RowTeam<Narrow<T>> {
public:
    static constexpr bool holds_rows = RowTeam<T>::holds_rows;
    static constexpr int held = 1;

    __device__ RowTeam(std::int64_t columns, TeamSize size, RowSumSlots& /*slots*/)
        : columns_(static_cast<int>(columns)),
          threads_(size.threads),
          team_(in_teams(threadIdx.x, threads_)),
          teams_(in_teams(blockDim.x, threads_)),
          column_((static_cast<int>(threadIdx.x) & (threads_ - 1)) * packet_size) {}

    __device__ int place_in_block() const { return team_; }
    __device__ std::int64_t first_row() const { return std::int64_t{blockIdx.x} * teams_; }

    template <class Visit>
    __device__ __forceinline__ void for_each_row(std::int64_t rows, const Visit& visit) {
        for (row_ = first_row() + team_; row_ - team_ < rows; row_ += gridDim.x * teams_) {
            has_row_ = row_ < rows;
            visit();
        }
        has_row_ = true;
    }

    template <class Visit>
    __device__ __forceinline__ void for_each_packet(const Visit& visit) const {
        if (has_row_ && column_ < columns_) {
            visit(0, holds_rows ? PacketPosition{row_, column_, packet_size}
                                : PacketGrid{0, columns_}.at(row_, column_));
        }
    }

    /// So many teams share an SM that they cover each other's waits.
    __device__ void prefetch_next(const MatrixRef& /*matrix*/, std::int64_t /*rows*/) const {}

    template <int N, class PacketSums>
    __device__ __forceinline__ std::array<float, N> means(const PacketSums& packet_sums) const {
        std::array<float, N> sums{};
        for_each_packet([&](int k, PacketPosition at) { sums = packet_sums(k, at); });
#pragma unroll
        for (float& sum : sums) {
            sum = sum_over_lanes(sum, threads_) / static_cast<float>(columns_);
        }
        return sums;
    }

    template <int N, class PacketSums>
    __device__ __forceinline__ std::array<float, N> means_by_thread(const PacketSums& packet_sums) const {
        return means<N>(packet_sums);
    }

private:
    int columns_;
    int threads_;
    int team_;
    int teams_;
    int column_;
    bool has_row_ = true;
    std::int64_t row_ = 0;
};

}  // namespace weft::detail

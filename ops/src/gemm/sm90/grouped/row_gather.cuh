#pragma once

// TMA cannot gather, so the whole loader warp copies such rows in packets, into the layout that TMA would
// have made. One warp must keep up with the tensor cores, so the usual step takes a multiplication and a copy
// for each packet and checks nothing. A step that needs zeros takes a slower loop.

#include "gemm/sm90/device/stack_copies.cuh"
#include "gemm/sm90/device/tiles.cuh"
#include "gemm/sm90/grouped/operands.hpp"
#include "kernels/support/packet_access.cuh"

namespace weft::detail::sm90 {

/// A lane copies one packet of every fourth row of a box, in rounds.
class RowGather {
protected:
    static constexpr int rows_per_round = warp_size / 8;

    __device__ __forceinline__ explicit RowGather(const GatheredRows& rows)
        : rows_(rows), stride_(static_cast<std::uint32_t>(rows.stride)) {}

    static __device__ __forceinline__ int first_row() {
        return static_cast<int>(threadIdx.x % warp_size / 8);
    }
    static __device__ __forceinline__ int own_byte() { return static_cast<int>(threadIdx.x % 8) * 16; }

    static __device__ __forceinline__ std::uint32_t place(std::uint32_t box, int round) {
        return box + swizzled_place(first_row() + round % 2 * rows_per_round, threadIdx.x % 8) +
               round / 2 * 8 * box_row_bytes;
    }

    __device__ __forceinline__ bool exists(std::uint32_t stored) const {
        return stored < static_cast<std::uint32_t>(rows_.stored_rows);
    }

    /// As one instruction, which the compiler would take apart.
    __device__ __forceinline__ const std::byte* in_row(const std::byte* in_first_row,
                                                       std::uint32_t stored) const {
        const std::byte* address = nullptr;
        asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(stored), "r"(stride_), "l"(in_first_row));
        return address;
    }

    /// Fills `height` rows with the bytes from `first_byte` on of the rows from `first` on. What lies outside
    /// `wanted` or the matrix becomes zeros.
    __device__ __forceinline__ void copy_with_zeros(std::uint32_t box, int height, int first,
                                                    Work::Span wanted, int first_byte) const {
        const int byte = first_byte + own_byte();
#pragma unroll 4
        for (int round = 0; round < height / rows_per_round; ++round) {
            const int row = first + first_row() + round * rows_per_round;
            const auto stored = row >= wanted.begin && row < wanted.end && byte < rows_.bytes
                                    ? static_cast<std::uint32_t>(rows_.order[row])
                                    : UINT32_MAX;
            start_padded_copy(place(box, round),
                              exists(stored) ? in_row(rows_.data + byte, stored) : rows_.data,
                              exists(stored) ? 16 : 0);
        }
    }

    __device__ __forceinline__ const GatheredRows& matrix() const { return rows_; }

private:
    const GatheredRows& rows_;
    std::uint32_t stride_;
};

/// A block's rows of a, step after step along them. Rows past the tile's end repeat its last.
class GatherAcross : RowGather {
public:
    __device__ __forceinline__ GatherAcross(const GatheredRows& rows, const Work& work)
        : RowGather(rows), tile_(work.rows) {
        bool all_exist = true;
#pragma unroll
        for (int round = 0; round < rounds; ++round) {
            stored_[round] =
                rows.order[min(tile_.begin + first_row() + round * rows_per_round, tile_.end - 1)];
        }
#pragma unroll
        for (const std::uint32_t stored : stored_) {
            all_exist = all_exist && exists(stored);
        }
        plain_bytes_ = __all_sync(whole_warp, all_exist) ? rows.bytes : 0;
    }

    __device__ __forceinline__ void operator()(std::uint32_t own, std::uint32_t /*common*/) {
        if (first_byte_ + box_row_bytes <= plain_bytes_) {
            const std::byte* first = matrix().data + first_byte_ + own_byte();
#pragma unroll
            for (int round = 0; round < rounds; ++round) {
                start_packet_copy(place(own, round), in_row(first, stored_[round]));
            }
        } else {
            copy_with_zeros(own, block_rows, tile_.begin, tile_, first_byte_);
        }
        first_byte_ += box_row_bytes;
    }

private:
    static constexpr int rounds = block_rows / rows_per_round;

    Work::Span tile_;
    std::array<std::uint32_t, rounds> stored_;
    int plain_bytes_;
    int first_byte_ = 0;
};

/// `Boxes` boxes of the columns of a or of b, step after step down a group's rows from `first` on. Columns
/// past the matrix's end keep what they held, since their sums are not used.
template <int Boxes>
class GatherDown : RowGather {
public:
    __device__ __forceinline__ GatherDown(const GatheredRows& rows, Work::Span group, int first,
                                          int first_column)
        : RowGather(rows), group_(group), row_(first), first_byte_(2 * first_column), next_(look_up()) {}

    __device__ __forceinline__ void operator()(std::uint32_t own, std::uint32_t common) {
        const std::uint32_t boxes = Boxes == boxes_per_panel ? own : common;
        const uint2 stored = next_;
        const int first = row_;
        row_ += box_size;
        next_ = look_up();
        if (!__all_sync(whole_warp, exists(stored.x) && exists(stored.y))) {
#pragma unroll 1
            for (int box = 0; box < Boxes; ++box) {
                copy_with_zeros(boxes + box * box_bytes, box_size, first, group_,
                                first_byte_ + box * box_row_bytes);
            }
            return;
        }
        const int byte = first_byte_ + own_byte();
        std::array<const std::byte*, box_size / rows_per_round> sources;
#pragma unroll
        for (int row = 0; row < box_size; row += rows_per_round) {
            sources[row / rows_per_round] =
                in_row(matrix().data + byte, __shfl_sync(whole_warp, row < warp_size ? stored.x : stored.y,
                                                         row % warp_size + first_row()));
        }
#pragma unroll
        for (int box = 0; box < Boxes; ++box) {
            if (byte + box * box_row_bytes < matrix().bytes) {
#pragma unroll
                for (int round = 0; round < box_size / rows_per_round; ++round) {
                    start_packet_copy(place(boxes + box * box_bytes, round),
                                      sources[round] + box * box_row_bytes);
                }
            }
        }
    }

private:
    /// Two of the next step's rows for each lane.
    __device__ __forceinline__ uint2 look_up() const {
        const auto one = [&](int row) {
            return row >= group_.begin && row < group_.end ? static_cast<std::uint32_t>(matrix().order[row])
                                                           : UINT32_MAX;
        };
        const int row = row_ + static_cast<int>(threadIdx.x % warp_size);
        return {one(row), one(row + warp_size)};
    }

    Work::Span group_;
    int row_;
    int first_byte_;
    uint2 next_;
};

}  // namespace weft::detail::sm90

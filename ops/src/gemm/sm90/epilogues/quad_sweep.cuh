#pragma once

// A path through a piece in quads: four neighbours in a row, which are 16 bytes in f32. So each instruction
// of a warp covers whole cache lines, where packets of f32 would touch every line twice.

#include "gemm/sm90/epilogues/handed_over.cuh"

namespace weft::detail::sm90 {

/// An epilogue thread's quads of a piece: one for each step of each box.
struct QuadSweep {
    static constexpr int quad_size = 4;
    static constexpr int lanes_per_row = box_size / quad_size;
    static constexpr int rows_per_step = epilogue_warps * warp_size / lanes_per_row;
    static constexpr int steps = ceil_div(block_rows, rows_per_step);

    __device__ __forceinline__ explicit QuadSweep(const Piece& piece)
        : row(static_cast<int>(threadIdx.x / lanes_per_row)),
          quad(static_cast<int>(threadIdx.x % lanes_per_row)),
          first_row(piece.rows.offset + row),
          first_column(piece.columns.offset + quad * quad_size),
          rows_left(min(block_rows, piece.rows.end - piece.rows.offset) - row),
          columns_left(piece.columns.end - first_column) {}

    /// How many rows of a box, from the thread's first on, lie inside the matrix.
    __device__ __forceinline__ int rows_in(int box) const {
        return box * box_size < columns_left ? rows_left : 0;
    }

    /// A step's sums, from a box in fp32. The swizzle repeats every four steps. In PTX, as the compiler would
    /// keep every step's address in a register. Past the block's end it reads another row.
    __device__ __forceinline__ float4 read(const Handover& handover, int step) const {
        static_assert(4 * rows_per_step % 8 == 0);
        const int near_row = row + (step & 3) * rows_per_step;
        const bool is_past_end = step + 1 == steps && row + step * rows_per_step >= block_rows;
        const std::uint32_t address =
            shared_address(&handover.memory[near_row * lanes_per_row + (quad ^ 2 * (near_row & 7))]) +
            (is_past_end ? 0 : (step & ~3) * rows_per_step * lanes_per_row * std::uint32_t{sizeof(float4)});
        float4 sums{};
        asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(sums.x), "=f"(sums.y), "=f"(sums.z), "=f"(sums.w)
                     : "r"(address)
                     : "memory");
        return sums;
    }

    int row;  ///< Like `quad`, in the box.
    int quad;
    int first_row;  ///< Like `first_column`, in the matrix.
    int first_column;
    int rows_left;
    int columns_left;
};

/// Steps through a thread's quads in one box of an f32 matrix with packed rows. Only steps within `rows`
/// touch memory.
class QuadCursor {
public:
    __device__ __forceinline__ QuadCursor(const MatrixRef& matrix, const QuadSweep& sweep, int box)
        : address_(reinterpret_cast<std::uint64_t>(static_cast<float*>(matrix.data) +
                                                   sweep.first_row * matrix.row_stride + sweep.first_column +
                                                   box * box_size)),
          step_bytes_(static_cast<std::uint32_t>(matrix.row_stride) *
                      std::uint32_t{QuadSweep::rows_per_step * sizeof(float)}) {}

    __device__ __forceinline__ void store(int step, int rows, float4 quad) const {
        asm volatile(
            "{ .reg .pred inside; setp.lt.s32 inside, %0, %1;"
            "@inside st.global.v4.f32 [%2], {%3, %4, %5, %6}; }" ::"r"(step * QuadSweep::rows_per_step),
            "r"(rows), "l"(address_), "f"(quad.x), "f"(quad.y), "f"(quad.z), "f"(quad.w)
            : "memory");
    }

    /// Rounds to nearest, but takes subnormal terms and sums as 0.
    __device__ __forceinline__ void add(int step, int rows, float4 quad) const {
        asm volatile(
            "{ .reg .pred inside; setp.lt.s32 inside, %0, %1;"
            "@inside red.global.add.v4.f32 [%2], {%3, %4, %5, %6}; }" ::"r"(step * QuadSweep::rows_per_step),
            "r"(rows), "l"(address_), "f"(quad.x), "f"(quad.y), "f"(quad.z), "f"(quad.w)
            : "memory");
    }

    /// In PTX, as the compiler would keep every step's offset in registers, and spill.
    __device__ __forceinline__ void advance() {
        asm volatile("mad.wide.u32 %0, %1, 1, %0;" : "+l"(address_) : "r"(step_bytes_));
    }

private:
    std::uint64_t address_;
    std::uint32_t step_bytes_;  // has_packed_rows() bounds it.
};

}  // namespace weft::detail::sm90

#pragma once

// The warp that fills the streaming kernel's stages.

#include "gemm/sm90/device/stages.cuh"
#include "gemm/sm90/streaming/scale_windows.cuh"

namespace weft::detail::sm90 {

class StreamLoader {
public:
    __device__ __forceinline__ StreamLoader(const StreamingParams& params, const StreamedTile& tile)
        : params_(params),
          tile_(tile),
          step_bytes_(weight_step_bytes(params.loop)),
          boxes_(input_step_boxes(params.loop)) {}

    /// Brings the first weights into L2. The previous kernel may still be writing them, but L2 stays
    /// coherent.
    __device__ __forceinline__ void prefetch() const {
        const int steps = min(params_.layout.prefetched_steps, tile_.steps);
        if (is_elected()) {
#pragma unroll 1
            for (int step = 0; step < steps; ++step) {
                prefetch_box(weights(0, step));
                prefetch_box(weights(1, step));
            }
        }
    }

    __device__ __forceinline__ void run(StageCursor& stages, RowTables& tables) const {
        if (params_.gathered.order != nullptr) {
            list_rows(tables);
            fill_stages<true>(stages, tables);
        } else if (is_elected()) {
            fill_stages<false>(stages, tables);
        }
    }

private:
    /// With the whole warp if it `Gathers`, and else with one thread.
    template <bool Gathers>
    __device__ __forceinline__ void fill_stages(StageCursor& stages, const RowTables& tables) const {
        const std::uint64_t policy = cache_policy(params_.streams_weights);
        const int weight_bytes = panel_columns * step_bytes_;
        const int input_box_bytes = params_.tile_rows * box_row_bytes;
        StackedBox upper = weights(0, 0);
        StackedBox lower = weights(1, 0);
        StackedBox rows{&params_.input, tile_.first_step * boxes_ * box_row_bytes, tile_.first_row, 0};
#pragma unroll 1
        for (int step = 0; step < tile_.steps; ++step, stages.advance()) {
            const std::uint32_t stage = stages.own_address();
            const BarrierAt done = stages.await_room();
            if constexpr (Gathers) {
                for (int box = 0; box < boxes_; ++box, rows.dense += box_row_bytes) {
                    gather(tables, stage + weight_bytes + box * input_box_bytes, rows.dense);
                }
                attach_copies(done);
                __syncwarp();
            }
            if (!Gathers || is_elected()) {
                done.arrive_expecting(weight_bytes + (Gathers ? 0 : boxes_ * input_box_bytes));
                load_box(stage, upper, done, policy);
                load_box(stage + weight_bytes / 2, lower, done, policy);
            }
            upper.dense += step_bytes_;
            lower.dense = upper.dense;
#pragma unroll
            for (int box = 0; box < 2; ++box) {
                if (!Gathers && box < boxes_) {
                    load_box(stage + weight_bytes + box * input_box_bytes, rows, done);
                    rows.dense += box_row_bytes;
                }
            }
        }
    }

    __device__ __forceinline__ StackedBox weights(int warpgroup, int step) const {
        const Axis::Place box = tile_.box(params_, warpgroup);
        return {&params_.weights[box.tile].values, (tile_.first_step + step) * step_bytes_, box.offset,
                tile_.group};
    }

    __device__ __forceinline__ void list_rows(RowTables& tables) const {
#pragma unroll 1
        for (int row = static_cast<int>(threadIdx.x % warp_size); row < tile_.rows; row += warp_size) {
            const std::int32_t stored = params_.gathered.order[tile_.first_row + row];
            tables.stored_rows[row] = stored < params_.gathered.stored_rows ? stored : -1;
        }
        __syncwarp();
    }

    /// The box's rows past the tile's keep what they held. Their sums are not used.
    __device__ __forceinline__ void gather(const RowTables& tables, std::uint32_t box, int first_byte) const {
        const GatheredRows& rows = params_.gathered;
        const int packet = static_cast<int>(threadIdx.x % 8);
        const int bytes = min(max(rows.bytes - first_byte - 16 * packet, 0), 16);
        const std::byte* first = rows.data + (bytes > 0 ? first_byte + 16 * packet : 0);
#pragma unroll 4
        for (int row = static_cast<int>(threadIdx.x % warp_size / 8); row < tile_.rows; row += 4) {
            const std::int32_t stored = tables.stored_rows[row];
            start_padded_copy(box + swizzled_place(row, packet), first + max(stored, 0) * rows.stride,
                              stored < 0 ? 0 : bytes);
        }
    }

    const StreamingParams& params_;
    const StreamedTile& tile_;
    int step_bytes_;
    int boxes_;
};

}  // namespace weft::detail::sm90

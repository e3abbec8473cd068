#pragma once

// How scales and zero points reach the math warps. Their rows are too short and too loosely aligned for TMA,
// so three warps load them, put them into the form that the main loop wants, and fill two windows in turn.

#include "gemm/sm90/device/scale_bits.cuh"
#include "gemm/sm90/streaming/tile.cuh"
#include "gemm/sm90/streaming/widen.cuh"

namespace weft::detail::sm90 {

constexpr int staging_warps = 3;

struct WindowBarriers {
    __device__ __forceinline__ void init() {
        for (int window = 0; window < 2; ++window) {
            full[window].init(staging_warps, 0);
            empty[window].init(math_warps, 0);
        }
    }

    std::array<Barrier, 2> full;
    std::array<Barrier, 2> empty;
};

/// What follows the stages in shared memory. A window has the slots of the weights, and then those of the
/// input.
struct RowTables {
    __device__ __forceinline__ std::byte* window(const StreamingParams& params, int which) {
        return reinterpret_cast<std::byte*>(this + 1) + which * window_bytes(params.loop, params.tile_rows);
    }

    struct alignas(16) Row {
        const std::byte* scales;
        const std::uint8_t* zero_points;
    };

    /// In the order of a slot, where a math thread finds its two rows side by side.
    std::array<Row, staged_rows> rows;
    std::array<std::int32_t, most_swapped_rows> stored_rows;
};
static_assert(sizeof(RowTables) == row_tables_bytes);

/// The staging warps' end. They are the block's last.
template <class T>
class WindowWriter {
public:
    /// It reads no global memory, and starts the first scales on their way into L2. Rows past a weight's end
    /// repeat its last.
    __device__ __forceinline__ WindowWriter(const StreamingParams& params, const StreamedTile& tile,
                                            RowTables& tables)
        : params_(params), tile_(tile), tables_(tables) {
        const auto block_out = static_cast<int>(params.format.block_out);
#pragma unroll 1
        for (int place = thread(); place < staged_rows; place += threads) {
            const int row = (place / 16 * 16 + place % 2 * 8 + place / 2 % 8) % panel_columns;
            const Axis::Place box = tile.box(params, row / box_size);
            const int stored = min(box.offset + row % box_size, box.end - 1);
            const StreamedWeight& weight = params.weights[box.tile];
            const MatrixRef scales = weight.scales.of(tile.group);
            const RowTables::Row entry{
                static_cast<const std::byte*>(scales.data) +
                    (block_out <= 1 ? stored * block_out : stored / block_out) * scales.row_stride *
                        scale_bytes(),
                weight.zero_points.of(tile.group).template address<std::uint8_t>(stored / 2, 0)};
            tables.rows[place] = entry;
            prefetch_line(entry.scales + column_of(0) * scales.column_stride * scale_bytes());
            if (has_zero_points()) {
                prefetch_line(entry.zero_points + column_of(0));
            }
        }
        asm volatile("bar.sync 2, %0;" ::"n"(threads) : "memory");
    }

    __device__ __forceinline__ void run(WindowBarriers& barriers) const {
        const int windows = ceil_div(tile_.steps * slots_per_step(params_.loop), window_slots);
#pragma unroll 1
        for (int index = 0; index < windows; ++index) {
            const int slot = index * window_slots + thread() % window_slots;
            std::byte* window = tables_.window(params_, index % 2);
            const Loaded loaded = load(column_of(slot));
            barriers.empty[index % 2].wait((index / 2 + 1) % 2);
            if (params_.loop == StreamingLoop::fp8) {
                start_input_scales(window, slot);
            }
            if (params_.loop == StreamingLoop::fp4) {
                store<WidenFp4<T>>(loaded, window);
            } else if (params_.format.type == WeightType::int4) {
                store<WidenInt4<T, StreamingLoop::int4>>(loaded, window);
            } else {
                store<WidenFp8<T>>(loaded, window);
            }
            commit_copies();
            wait_for_copies<0>();
            barriers.full[index % 2].arrive_as_warp();
        }
    }

private:
    static constexpr int threads = staging_warps * warp_size;
    static constexpr int rows_at_once = threads / window_slots;
    static constexpr int rounds = staged_rows / rows_at_once;
    static_assert(staged_rows % rows_at_once == 0 && rows_at_once % 4 == 0);

    /// As stored, so that nothing waits for a load before all have started.
    struct Loaded {
        std::array<std::uint32_t, rounds> scales;
        std::array<std::uint32_t, rounds> zero_points;
    };

    static __device__ __forceinline__ int thread() {
        return static_cast<int>(threadIdx.x) - (streaming_threads - threads);
    }
    static __device__ __forceinline__ int place_in(int round) {
        return thread() / window_slots + round * rows_at_once;
    }

    __device__ __forceinline__ DType scale_dtype() const { return params_.weights[0].scales.first.dtype; }
    __device__ __forceinline__ int scale_bytes() const {
        return scale_dtype() == DType::f32 ? 4 : scale_dtype() == DType::u8 ? 1 : 2;
    }
    __device__ __forceinline__ bool has_zero_points() const {
        return params_.format.zero_points != ZeroPoints::none;
    }

    /// Slots past the end of k repeat the last scales.
    __device__ __forceinline__ int column_of(int slot) const {
        const auto block_in = static_cast<int>(params_.format.block_in);
        const int k = tile_.first_step * quantized_step +
                      slot * (slots_per_step(params_.loop) == 1 ? quantized_step : finest_scale_block);
        return block_in == 0 ? 0 : min(k / block_in, params_.scale_columns - 1);
    }

    __device__ __forceinline__ Loaded load(int column) const {
        Loaded loaded{};
        visit_scale_bits(scale_bytes(), [&](auto bits) {
            const std::int64_t offset = column * params_.weights[0].scales.first.column_stride;
#pragma unroll
            for (int round = 0; round < rounds; ++round) {
                loaded.scales[round] =
                    reinterpret_cast<const decltype(bits)*>(tables_.rows[place_in(round)].scales)[offset];
            }
        });
        if (has_zero_points()) {
            const std::int64_t offset = column * params_.weights[0].zero_points.first.column_stride;
#pragma unroll
            for (int round = 0; round < rounds; ++round) {
                loaded.zero_points[round] = tables_.rows[place_in(round)].zero_points[offset];
            }
        }
        return loaded;
    }

    template <class Widen>
    __device__ __forceinline__ void store(const Loaded& loaded, std::byte* window) const {
        auto* slot =
            reinterpret_cast<uint2*>(window + thread() % window_slots * weight_slot_bytes) + place_in(0);
        const std::uint32_t added = !has_zero_points()                                    ? 8
                                    : params_.format.zero_points == ZeroPoints::minus_one ? 1
                                                                                          : 0;
        const int nibble_shift = place_in(0) / 2 % 2 * 4;
#pragma unroll
        for (int round = 0; round < rounds; ++round) {
            const float scale = widen_scale(loaded.scales[round], scale_dtype());
            slot[round * rows_at_once] =
                Widen::prepare(scale, (loaded.zero_points[round] >> nibble_shift & 15U) + added);
        }
    }

    __device__ __forceinline__ void start_input_scales(std::byte* window, int slot) const {
        const std::uint32_t place = shared_address(window) + window_slots * weight_slot_bytes +
                                    thread() % window_slots * input_slot_bytes(params_.tile_rows);
        const int step = tile_.first_step + min(slot, tile_.steps - 1);
        const float* source = params_.input_scales.address<float>(tile_.first_row + place_in(0), step);
#pragma unroll 1
        for (int row = place_in(0); row < tile_.rows; row += rows_at_once) {
            const int in_slot =
                (row & ~14) | (row & 6) << 1 | (row & 8) >> 2;  // As SlotAddresses::inputs() reads.
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(place + 4 * in_slot), "l"(source)
                         : "memory");
            source += rows_at_once * params_.input_scales.row_stride;
        }
    }

    const StreamingParams& params_;
    const StreamedTile& tile_;
    RowTables& tables_;
};

/// Where a math thread finds a step's first slot.
struct SlotAddresses {
    /// For the thread's two rows.
    __device__ __forceinline__ uint4 weights(int slot) const {
        return read_shared_packet(of_weights + slot * weight_slot_bytes);
    }

    /// The f32 scales of the four rows of input that the thread has among 16, from row 16 * `index` on.
    __device__ __forceinline__ uint4 inputs(int index) const {
        return read_shared_packet(of_input + index * 64);
    }

    std::uint32_t of_weights;
    std::uint32_t of_input;
};

/// A math warp's end.
struct WindowReader {
    /// Calls visit(slots, whether it is the first) for each step.
    template <StreamingLoop Loop, class Visit>
    __device__ __forceinline__ void for_each_step(int steps, const Visit& visit) const {
        constexpr int steps_per_window = window_slots / slots_per_step(Loop);
#pragma unroll 1
        for (unsigned index = 0, step = 0; step < static_cast<unsigned>(steps); ++index) {
            const std::uint32_t window = first_window + index % 2 * window_bytes(Loop, params.tile_rows);
            SlotAddresses slots{window + threadIdx.x / 4 * 16,
                                window + window_slots * weight_slot_bytes + threadIdx.x % 4 * 16};
            barriers.full[index % 2].wait(index / 2 % 2);
            const unsigned end = min(step + steps_per_window, static_cast<unsigned>(steps));
#pragma unroll 1
            do {
                visit(slots, step == 0);
                slots.of_weights += slots_per_step(Loop) * weight_slot_bytes;
                slots.of_input += input_slot_bytes(params.tile_rows);
            } while (++step < end);
            barriers.empty[index % 2].arrive_as_warp();
        }
    }

    const StreamingParams& params;
    WindowBarriers& barriers;
    std::uint32_t first_window;
};

}  // namespace weft::detail::sm90

#pragma once

// How scales and zero points reach the math warps. Their rows are too short and too loosely aligned for TMA,
// so three warps load them, put them into the form that the main loop wants, and fill two windows in turn.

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

    std::array<const std::byte*, panel_columns> scales;
    std::array<const std::uint8_t*, panel_columns> zero_points;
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
        for (int row = thread(); row < panel_columns; row += threads) {
            const Axis::Place box = tile.box(params, row / box_size);
            const int stored = min(box.offset + row % box_size, box.end - 1);
            const MatrixRef scales = params.weights[box.tile].scales.of(tile.group);
            tables.scales[row] = static_cast<const std::byte*>(scales.data) +
                                 (block_out == 0 ? 0 : stored / block_out) * scales.row_stride * scale_bytes();
            tables.zero_points[row] =
                params.weights[box.tile].zero_points.of(tile.group).template address<std::uint8_t>(stored / 2, 0);
            prefetch_line(tables.scales[row] + column_of(0) * scales.column_stride * scale_bytes());
            if (has_zero_points()) {
                prefetch_line(tables.zero_points[row]);
            }
        }
        asm volatile("bar.sync 2, %0;" ::"n"(threads) : "memory");
    }

    __device__ __forceinline__ void run(WindowBarriers& barriers) const {
        const int windows = ceil_div(tile_.steps * params_.slots_per_step, window_slots);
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
                store<WidenInt4<T, true>>(loaded, window);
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
    static constexpr int rounds = ceil_div(panel_columns, rows_at_once);

    /// As stored, so that nothing waits for a load before all have started.
    struct Loaded {
        std::array<std::uint32_t, rounds> scales;
        std::array<std::uint32_t, rounds> zero_points;
    };

    static __device__ __forceinline__ int thread() {
        return static_cast<int>(threadIdx.x) - (streaming_threads - threads);
    }
    static __device__ __forceinline__ int row_in(int round) {
        const int row = thread() / window_slots + round * rows_at_once;
        return round + 1 < rounds ? row : min(row, panel_columns - 1);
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
        const int k = tile_.first_step * quantized_step + slot * (quantized_step / params_.slots_per_step);
        return block_in == 0 ? 0 : min(k / block_in, params_.scale_columns - 1);
    }

    __device__ __forceinline__ Loaded load(int column) const {
        Loaded loaded{};
        const auto load_scales = [&](auto bits) {
            const std::int64_t offset = column * params_.weights[0].scales.first.column_stride;
#pragma unroll
            for (int round = 0; round < rounds; ++round) {
                loaded.scales[round] =
                    __ldca(reinterpret_cast<const decltype(bits)*>(tables_.scales[row_in(round)]) + offset);
            }
        };
        if (scale_bytes() == 4) {
            load_scales(std::uint32_t{});
        } else if (scale_bytes() == 2) {
            load_scales(std::uint16_t{});
        } else {
            load_scales(std::uint8_t{});
        }
        if (has_zero_points()) {
            const std::int64_t offset = column * params_.weights[0].zero_points.first.column_stride;
#pragma unroll
            for (int round = 0; round < rounds; ++round) {
                loaded.zero_points[round] = __ldca(tables_.zero_points[row_in(round)] + offset);
            }
        }
        return loaded;
    }

    /// A math thread finds the slots of its two rows side by side.
    template <class Widen>
    __device__ __forceinline__ void store(const Loaded& loaded, std::byte* window) const {
        auto* slot = reinterpret_cast<uint2*>(window + thread() % window_slots * weight_slot_bytes);
        const std::uint32_t added = !has_zero_points() ? 8 : params_.format.zero_points == ZeroPoints::minus_one ? 1 : 0;
#pragma unroll
        for (int round = 0; round < rounds; ++round) {
            const int row = row_in(round);
            const std::uint32_t bits = loaded.scales[round];
            const float scale = scale_dtype() == DType::f32    ? __uint_as_float(bits)
                                : scale_dtype() == DType::bf16 ? unpack_pair<BFloat16>(bits).x
                                : scale_dtype() == DType::f16  ? unpack_pair<Float16>(bits).x
                                                               : from_e8m0(static_cast<std::uint8_t>(bits));
            slot[row / 16 * 16 + row % 8 * 2 + row / 8 % 2] =
                Widen::prepare(scale, (loaded.zero_points[round] >> (row % 2 * 4) & 15U) + added);
        }
    }

    __device__ __forceinline__ void start_input_scales(std::byte* window, int slot) const {
        const std::uint32_t place = shared_address(window) + window_slots * weight_slot_bytes +
                                    thread() % window_slots * input_slot_bytes(params_.tile_rows);
        const int step = tile_.first_step + min(slot, tile_.steps - 1);
#pragma unroll 1
        for (int row = thread() / window_slots; row < tile_.rows; row += rows_at_once) {
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(place + 4 * row),
                         "l"(params_.input_scales.address<float>(tile_.first_row + row, step))
                         : "memory");
        }
    }

    const StreamingParams& params_;
    const StreamedTile& tile_;
    RowTables& tables_;
};

/// A math warp's end. It reads a step's slots between begin_step() and end_step().
class WindowReader {
public:
    __device__ __forceinline__ WindowReader(const StreamingParams& params, WindowBarriers& barriers,
                                            RowTables& tables)
        : barriers_(barriers),
          first_window_(shared_address(tables.window(params, 0))),
          window_bytes_(window_bytes(params.loop, params.tile_rows)) {}

    __device__ __forceinline__ void begin_step() {
        if (slot_ % window_slots == 0) {
            barriers_.full[window()].wait(slot_ / (2 * window_slots) % 2);
        }
    }

    /// For the thread's two rows, from one of the step's slots.
    __device__ __forceinline__ uint4 weight_slots(std::uint32_t slot) const {
        return read_shared_packet(address() + (slot_ % window_slots + slot) * weight_slot_bytes +
                                  threadIdx.x / 4 * 16);
    }

    /// The address of the step's scale for the tile's first row.
    __device__ __forceinline__ std::uint32_t input_slot(int tile_rows) const {
        return address() + window_slots * weight_slot_bytes + slot_ % window_slots * input_slot_bytes(tile_rows);
    }

    __device__ __forceinline__ void end_step(int slots) {
        if ((slot_ + slots) % window_slots == 0) {
            barriers_.empty[window()].arrive_as_warp();
        }
        slot_ += slots;
    }

private:
    __device__ __forceinline__ std::uint32_t window() const { return slot_ / window_slots % 2; }
    __device__ __forceinline__ std::uint32_t address() const { return first_window_ + window() * window_bytes_; }

    WindowBarriers& barriers_;
    std::uint32_t first_window_;
    std::uint32_t window_bytes_;
    std::uint32_t slot_ = 0;
};

}  // namespace weft::detail::sm90

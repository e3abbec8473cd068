#pragma once

// How a math warp of the FP8 loop gets its scales. Shared memory is full, so the warp loads them itself, well
// ahead, and its lanes pass them around. Past an edge they repeat the last ones.

#include "gemm/sm90/device/scale_bits.cuh"
#include "gemm/sm90/device/tiles.cuh"
#include "gemm/sm90/epilogues/handover.cuh"

namespace weft::detail::sm90 {

constexpr int sums_per_box = box_size / 2;

/// The scales of a math thread's two rows of input.
class InputScaleRows {
public:
    __device__ __forceinline__ InputScaleRows(const PersistentParams& params, const Work& work)
        : scales_(params.scales.input) {
        const Axis::Place rows = params.source.axes.m.locate(work.row_unit);
        const int row = rows.offset + static_cast<int>(first_math_row() + threadIdx.x % warp_size / 4);
        upper_ = min(row, rows.end - 1) * static_cast<int>(scales_.row_stride);
        has_lower_ = row + 8 < rows.end;
    }

    __device__ __forceinline__ std::array<float, 2> load(int step) const {
        const auto* data = static_cast<const float*>(scales_.data);
        const int upper = upper_ + step * static_cast<int>(scales_.column_stride);
        return {data[upper], data[upper + (has_lower_ ? 8 * static_cast<int>(scales_.row_stride) : 0)]};
    }

private:
    const MatrixRef& scales_;
    int upper_;
    bool has_lower_;
};

/// Those of one panel and one step.
struct PanelScales {
    __device__ __forceinline__ float of_sum(int index) const {
        return of_rows[index % 4 / 2] * of_boxes[index / sums_per_box];
    }

    std::array<float, 2> of_rows;
    std::array<float, boxes_per_panel> of_boxes;
};

/// Scales that change along k. They come in windows of a few steps, of which the first has only step 0. Lane
/// l holds those of the window's step l % 4: of its rows of input, and of the tile's box l / 4 % 4 of
/// weights.
class StepScales {
public:
    static constexpr int window = 4;

    /// Starts loading the first window.
    __device__ __forceinline__ StepScales(const PersistentParams& params, const Work& work)
        : scales_(params.scales), last_step_(work.steps - 1), input_rows_(params, work) {
        const Axis::Place columns = box_of(params, work, static_cast<int>(threadIdx.x) / window % 4);
        const MatrixRef& weights = scales_.weights[columns.tile];
        weight_row_ = static_cast<const std::byte*>(weights.data) +
                      (min(columns.offset, columns.end - 1) >> scales_.block_shift) * weights.row_stride *
                          scales_.bytes;
        load(0);
    }

    /// Moves on to the window that was loading.
    __device__ __forceinline__ void advance() {
        inputs_ = next_inputs_;
        weight_ = widen_scale(next_weight_, scales_.weights[0].dtype);
    }

    /// Starts loading the next.
    __device__ __forceinline__ void load_window(int first_step) {
        load(min(first_step + static_cast<int>(threadIdx.x % window), last_step_));
    }

    /// `slot` is the step's place in the window.
    __device__ __forceinline__ PanelScales of(int slot, int panel) const {
        const int first = panel * boxes_per_panel * window + slot;
        return {{__shfl_sync(whole_warp, inputs_[0], slot, window),
                 __shfl_sync(whole_warp, inputs_[1], slot, window)},
                {__shfl_sync(whole_warp, weight_, first), __shfl_sync(whole_warp, weight_, first + window)}};
    }

private:
    __device__ __forceinline__ void load(int step) {
        next_inputs_ = input_rows_.load(step);
        const std::byte* weight = weight_row_ + step * scales_.bytes_per_step;
        visit_scale_bits(scales_.bytes,
                         [&](auto bits) { next_weight_ = *reinterpret_cast<const decltype(bits)*>(weight); });
    }

    const TileScales& scales_;
    int last_step_;
    InputScaleRows input_rows_;
    const std::byte* weight_row_;
    std::array<float, 2> inputs_{};
    float weight_ = 0;
    std::array<float, 2> next_inputs_{};
    std::uint32_t next_weight_ = 0;  // As stored.
};

/// One scale for each row and each column, for all of k.
template <int Panels>
class OuterScales {
public:
    /// Starts loading them.
    __device__ __forceinline__ OuterScales(const PersistentParams& params, const Work& work)
        : dtype_(params.scales.weights[0].dtype), of_rows_(InputScaleRows(params, work).load(0)) {
#pragma unroll
        for (int box = 0; box < boxes; ++box) {
            const Axis::Place columns = box_of(params, work, box);
            const MatrixRef& weights = params.scales.weights[columns.tile];
            const int left = columns.offset + 2 * static_cast<int>(threadIdx.x % warp_size);
            visit_scale_bits(params.scales.bytes, [&](auto bits) {
                of_columns_[box] = {*weights.address<decltype(bits)>(min(left, columns.end - 1), 0),
                                    *weights.address<decltype(bits)>(min(left + 1, columns.end - 1), 0)};
            });
        }
    }

    __device__ __forceinline__ PanelScales of_rows() const { return {of_rows_, {1, 1}}; }

    __device__ __forceinline__ void scale_columns(std::array<float, Panels * panel_columns / 2>& sums) const {
#pragma unroll
        for (int box = 0; box < boxes; ++box) {
            const std::array<float, 2> own{widen_scale(of_columns_[box][0], dtype_),
                                           widen_scale(of_columns_[box][1], dtype_)};
#pragma unroll
            for (int i = 0; i < sums_per_box; i += 4) {
                const int holder = i + static_cast<int>(threadIdx.x % 4);
                const std::array<float, 2> pair{__shfl_sync(whole_warp, own[0], holder),
                                                __shfl_sync(whole_warp, own[1], holder)};
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    sums[box * sums_per_box + i + j] *= pair[j % 2];
                }
            }
        }
    }

private:
    static constexpr int boxes = Panels * boxes_per_panel;

    DType dtype_;
    std::array<float, 2> of_rows_;
    std::array<std::array<std::uint32_t, 2>, boxes> of_columns_;  // The lane's two of each box, as stored.
};

}  // namespace weft::detail::sm90

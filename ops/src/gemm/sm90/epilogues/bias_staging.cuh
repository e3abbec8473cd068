#pragma once

// How the bias of a Work reaches the math warps: the loader warp puts it into shared memory, in fp32.

#include <array>

#include "gemm/sm90/device/ptx.cuh"
#include "gemm/sm90/device/tiles.cuh"
#include "gemm/sm90/epilogues/handover.cuh"

namespace weft::detail::sm90 {

/// A lane's two columns of the bias of one box. They are widened only when stored, so that the boxes' loads
/// overlap.
class BiasPair {
public:
    __device__ __forceinline__ void load(const MatrixRef& bias, int group, Axis::Place columns) {
        const int column = columns.offset + 2 * static_cast<int>(threadIdx.x % warp_size);
        if (bias && column < columns.end) {
            dtype_ = bias.dtype;
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                bits_[i] = dtype_ == DType::f32 ? *bias.address<std::uint32_t>(group, column + i)
                                                : *bias.address<std::uint16_t>(group, column + i);
            }
        }
    }

    __device__ __forceinline__ float2 widened() const {
        if (dtype_ == DType::f32) {
            return bits_as<float2>(bits_);
        }
        const std::uint32_t pair = bits_[0] | bits_[1] << 16;
        return dtype_ == DType::bf16 ? unpack_pair<BFloat16>(pair) : unpack_pair<Float16>(pair);
    }

private:
    std::array<std::uint32_t, 2> bits_{};
    DType dtype_ = DType::f32;
};

/// Its users keep their own parity: the loader's starts at 1, and the math warps' at 0.
struct StagedBias {
    static constexpr int boxes = panels_per_tile * boxes_per_panel;

    __device__ __forceinline__ void init(std::uint32_t patience) {
        full.init(1, patience);
        empty.init(math_warps, patience);
    }

    /// After the Work's operands, when the stages are full and the loader would only wait.
    __device__ __forceinline__ void stage(const PersistentParams& params, const Work& work,
                                          std::uint32_t& parity) {
        const OutputRow& outputs = params.outputs[params.source.axes.m.locate(work.row_unit).tile];
        std::array<BiasPair, boxes> loaded;
#pragma unroll
        for (int box = 0; box < boxes; ++box) {
            const Axis::Place columns =
                params.source.locate_box(work.first_panel + box / boxes_per_panel, box % boxes_per_panel);
            loaded[box].load(outputs[columns.tile].bias, work.group, columns);
        }
        empty.wait(parity);
#pragma unroll
        for (int box = 0; box < boxes; ++box) {
            pairs[box * warp_size + threadIdx.x % warp_size] = loaded[box].widened();
        }
        full.arrive_as_warp();
        parity ^= 1U;
    }

    template <bool Swapped, std::size_t Count>
    __device__ __forceinline__ void add_to_sums(std::array<float, Count>& sums, std::uint32_t& parity) {
        full.wait(parity);
        const float* of_rows = &pairs[0].x + first_math_row() + threadIdx.x % warp_size / 4;
        const float2 upper{of_rows[0], of_rows[0]};
        const float2 lower{of_rows[8], of_rows[8]};
#pragma unroll
        for (std::size_t i = 0; i < Count; i += 4) {
            const float2 first = Swapped ? upper : pairs[i + threadIdx.x % 4];
            const float2 second = Swapped ? lower : first;
            sums[i] += first.x;
            sums[i + 1] += first.y;
            sums[i + 2] += second.x;
            sums[i + 3] += second.y;
        }
        empty.arrive_as_warp();
        parity ^= 1U;
    }

    std::array<float2, boxes * box_size / 2> pairs;
    Barrier full;
    Barrier empty;
};

}  // namespace weft::detail::sm90

#pragma once

// How the bias of a Work reaches the math warps: they load it while their first products run, and
// share it through shared memory, in fp32.

#include <array>

#include "gemm/sm90/device/ptx.cuh"
#include "gemm/sm90/device/tiles.cuh"
#include "gemm/sm90/epilogues/handover.cuh"

namespace weft::detail::sm90 {

/// A lane's two columns of the bias of one box. They are widened only when used, so that nothing
/// waits for their loads.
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

struct StagedBias {
    static constexpr int boxes = panels_per_tile * boxes_per_panel;

    __device__ __forceinline__ void init(std::uint32_t patience) {
        full.init(boxes, patience);
        empty.init(math_warps, patience);
    }

    std::array<float2, boxes * box_size / 2> pairs;
    Barrier full;
    Barrier empty;
};

/// A math warp's use of a StagedBias. For each Work it calls fetch(), then publish() once or more, and then
/// add_to_sums().
class BiasAdder {
public:
    __device__ __forceinline__ explicit BiasAdder(StagedBias& staged) : staged_(staged) {}

    /// Each warp of the first warpgroup starts loading one box.
    __device__ __forceinline__ void fetch(const PersistentParams& params, const Work& work) {
        const int box = __shfl_sync(whole_warp, static_cast<int>(first_math_row()) / 16, 0);
        if (box < StagedBias::boxes) {
            const OutputRow& outputs = params.outputs[params.source.axes.m.locate(work.row_unit).tile];
            const Axis::Place columns = box_of(params, work, box);
            fetched_.load(outputs[columns.tile].bias, work.group, columns);
            has_fetched_ = true;
        }
    }

    /// Does nothing unless it follows a fetch().
    __device__ __forceinline__ void publish() {
        if (has_fetched_) {
            staged_.empty.wait(parity_ ^ 1U);
            staged_.pairs[threadIdx.x % warpgroup_size] = fetched_.widened();
            staged_.full.arrive_as_warp();
        }
        has_fetched_ = false;
        fetched_ = {};  // So that it holds no registers until the next fetch().
    }

    template <bool Swapped, std::size_t Count>
    __device__ __forceinline__ void add_to_sums(std::array<float, Count>& sums) {
        staged_.full.wait(parity_);
        const float* of_rows = &staged_.pairs[0].x + first_math_row() + threadIdx.x % warp_size / 4;
        const float2 upper{of_rows[0], of_rows[0]};
        const float2 lower{of_rows[8], of_rows[8]};
#pragma unroll
        for (std::size_t i = 0; i < Count; i += 4) {
            const float2 first = Swapped ? upper : staged_.pairs[i + threadIdx.x % 4];
            const float2 second = Swapped ? lower : first;
            sums[i] += first.x;
            sums[i + 1] += first.y;
            sums[i + 2] += second.x;
            sums[i + 3] += second.y;
        }
        staged_.empty.arrive_as_warp();
        parity_ ^= 1U;
    }

private:
    StagedBias& staged_;
    BiasPair fetched_;
    bool has_fetched_ = false;
    std::uint32_t parity_ = 0;
};

}  // namespace weft::detail::sm90

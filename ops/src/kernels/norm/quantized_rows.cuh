#pragma once

// Quantising a norm's output while its team still holds the row.

#include "kernels/norm/row_team.cuh"
#include "kernels/quantize/input_packets.cuh"

namespace weft::detail {

/// A reader of run_normed_sum()'s output, which has a 16-bit type.
template <class T>
class RowQuantizer {
public:
    /// `warps` are those of a team.
    __device__ RowQuantizer(const InputQuantization& job, int warps) : job_(job), warps_(warps) {}

    __device__ __forceinline__ void take(int k, const Packet& normed) {
        held_[k] = is_bf16() ? pack<BFloat16>(normed) : pack<Float16>(normed);
    }

    /// The whole block calls it.
    __device__ __forceinline__ void finish_row(const RowTeam<T>& team) {
        std::array<std::uint32_t, held> largest{};
        std::uint32_t of_token = 0;
        team.for_each_packet([&](int k, PacketPosition /*at*/) {
            largest[k] = largest_bits_of(widened(k));
            of_token = max(of_token, largest[k]);
        });
        if (job_.scaling == InputScaling::token) {
            of_token = largest_in_team(of_token);
        }
        PacketScale scale;
        team.for_each_warp_packet([&](int k, PacketPosition at, bool is_inside) {
            scale.advance(job_, k, largest[k], of_token);
            if (is_inside) {
                write_quantized(job_, at, widened(k), scale);
            }
        });
        held_ = {};  // Frees the registers for the next row's sum.
    }

private:
    static constexpr int held = RowTeam<T>::held;

    __device__ __forceinline__ bool is_bf16() const {
        return is_half<T> ? std::is_same_v<T, BFloat16> : job_.x.dtype == DType::bf16;
    }

    __device__ __forceinline__ Packet widened(int k) const {
        return is_bf16() ? unpack<BFloat16>(held_[k]) : unpack<Float16>(held_[k]);
    }

    /// The barrier of the next row's sum keeps its writes behind these reads.
    __device__ __forceinline__ std::uint32_t largest_in_team(std::uint32_t largest) const {
        __shared__ std::uint32_t of_warp[most_row_warps];
        largest = __reduce_max_sync(whole_warp, largest);
        if (warps_ == 1) {
            return largest;
        }
        const int warp = static_cast<int>(threadIdx.x / warp_size);
        if (chunk_lane() == 0) {
            of_warp[warp] = largest;
        }
        __syncthreads();
        return __reduce_max_sync(whole_warp, of_warp[warp ^ (chunk_lane() & (warps_ - 1))]);
    }

    const InputQuantization& job_;
    int warps_;
    std::array<uint4, held> held_{};
};

}  // namespace weft::detail

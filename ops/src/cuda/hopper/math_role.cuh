#pragma once

#include "cuda/hopper/persistent_shared.cuh"

namespace weft::detail::hopper {

/// One of the persistent kernel's two warpgroups that multiply: 64 rows of each item, plus the bias.
///
/// The Handover holds only part of an item. The last part is kept in registers, and handed over from inside
/// the next main loop as soon as there is room.
template <class T, bool AKMajor, bool BKMajor>
class MathWarpgroup {
public:
    __device__ __forceinline__ MathWarpgroup(const PersistentParams& params, PersistentShared& shared,
                                             int index)
        : params_(params),
          shared_(shared),
          index_(index),
          cursor_{.b_stages = params.b_stages},
          handover_(shared.handover) {}

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int item = first_item(); item < params_.order.items; item += params_.order.clusters) {
            const int panels = params_.order.panels_of(item);
            if (panels == panels_per_tile) {
                compute<panels_per_tile>();
            } else if (panels == 1) {
                compute<1>();
            }
        }
        hand_over_kept();
    }

private:
    static constexpr int sums_per_box = box_size / 2;
    static constexpr int sums_per_panel = boxes_per_panel * sums_per_box;

    __device__ __forceinline__ bool rounds() const { return params_.epilogue != EpilogueKind::add; }

    template <int Panels>
    __device__ __forceinline__ void compute() {
        std::array<float, Panels * sums_per_panel> sums;
        shared_.ring.consume(
            cursor_, params_.source.axes.k.units,
            [&](std::uint32_t a_stage, std::uint32_t b_stage, int k, bool add) {
                start_product<T, Panels * panel_columns, AKMajor, BKMajor>(
                    sums.data(), a_stage + index_ * box_bytes, b_stage + a_stage_bytes, k, add);
            },
            [&] {
                if (has_kept_ && handover_.is_free()) {
                    hand_over_kept();
                }
            });
        pin_sums<Panels * sums_per_panel>(sums.data());
        hand_over_kept();
        if (params_.has_bias) {
            add_bias(sums);
        }
        if (rounds()) {
            hand_over<Panels>(true, [&](int panel, int i) {
                return pack_pair<T>(sums[panel * sums_per_panel + 2 * i],
                                    sums[panel * sums_per_panel + 2 * i + 1]);
            });
        } else {
            hand_over<Panels * boxes_per_panel>(
                false, [&](int box, int i) { return __float_as_uint(sums[box * sums_per_box + i]); });
        }
    }

    template <std::size_t Count>
    __device__ __forceinline__ void add_bias(std::array<float, Count>& sums) {
        shared_.bias_full.wait(bias_parity_);
#pragma unroll
        for (std::size_t i = 0; i < Count; i += 4) {
            const float2 bias = shared_.bias[i + threadIdx.x % 4];
            sums[i] += bias.x;
            sums[i + 1] += bias.y;
            sums[i + 2] += bias.x;
            sums[i + 3] += bias.y;
        }
        shared_.bias_empty.arrive_as_warp();
        bias_parity_ ^= 1U;
    }

    /// Hands over all portions but the last, which it keeps. word(portion, i) gives their contents.
    template <int Portions, class Word>
    __device__ __forceinline__ void hand_over(bool rounded, const Word& word) {
#pragma unroll
        for (int portion = 0; portion < Portions; ++portion) {
#pragma unroll
            for (int i = 0; i < static_cast<int>(kept_.size()); ++i) {
                kept_[i] = word(portion, i);
            }
            has_kept_ = portion + 1 == Portions && Portions > 1;
            if (!has_kept_) {
                handover_.put(kept_, rounded);
            }
        }
    }

    __device__ __forceinline__ void hand_over_kept() {
        if (has_kept_) {
            handover_.put(kept_, rounds());
            has_kept_ = false;
        }
    }

    const PersistentParams& params_;
    PersistentShared& shared_;
    int index_;
    OperandRing::Cursor cursor_;
    HandoverWriter handover_;
    Portion kept_{};
    bool has_kept_ = false;
    std::uint32_t bias_parity_ = 0;
};

}  // namespace weft::detail::hopper

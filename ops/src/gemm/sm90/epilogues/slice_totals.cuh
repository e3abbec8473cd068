#pragma once

#include "gemm/sm90/epilogues/cluster_sum.cuh"

namespace weft::detail::sm90 {

/// A short swapped tile whose threads also hold a running total for each sum, and so have an SM alone.
struct TotalledTile : SwappedTile<swapped_row_step, most_short_rows> {
    static constexpr int totals = most_short_rows / 2;
    static constexpr int most_sums = 2 * totals;
};

/// For SlicesInTurn. The math warps add up the slices in registers, and finish the total as a lone split.
struct SliceTotals {
    using LoneSplit = ClusterSum<false>;
    static constexpr int registers = LoneSplit::registers;
    using Shared = LoneSplit::Shared;

    template <class Kernel>
    static __device__ __forceinline__ void load(const SplitParams& /*params*/, const Work& /*work*/,
                                                StageCursor& /*stages*/) {}

    template <class Kernel>
    class Taking {
    public:
        __device__ __forceinline__ Taking(const SplitParams& params, typename Kernel::Shared& shared,
                                          const typename Kernel::Scheduler& scheduler)
            : split_(params, shared, scheduler), slices_(params.slices), left_(params.slices.count) {
#pragma unroll
            for (float& total : totals_) {
                total = slices_.zero;
            }
        }

        __device__ __forceinline__ void prepare(const Work& /*work*/) {}
        __device__ __forceinline__ void meanwhile() {}
        __device__ __forceinline__ void flush() {}

        template <std::size_t Count>
        __device__ __forceinline__ void take(std::array<float, Count>& sums, StageCursor& stages) {
            if (slices_.are_rounded) {
                round_sums<typename Kernel::Element>(sums);
            }
            std::array<float, Count> so_far;
#pragma unroll
            for (std::size_t i = 0; i < Count; ++i) {
                so_far[i] = totals_[i] += sums[i];
            }
            if (--left_ == 0) {
                split_.take(so_far, stages);
            }
        }

        __device__ __forceinline__ void after(const Work& work) {
            if (left_ == 0) {
                split_.after(work);
            }
        }

    private:
        LoneSplit::Taking<Kernel> split_;
        const Slices& slices_;
        int left_;
        std::array<float, TotalledTile::totals> totals_;
    };
};

}  // namespace weft::detail::sm90

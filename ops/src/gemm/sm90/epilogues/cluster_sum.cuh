#pragma once

// The Epilogue of a split k.

#include "gemm/sm90/device/schedulers.cuh"
#include "gemm/sm90/epilogues/partial_sums.cuh"

namespace weft::detail::sm90 {

template <class T, std::size_t Count>
__device__ __forceinline__ void round_sums(std::array<float, Count>& sums) {
#pragma unroll
    for (std::size_t i = 0; i < Count; i += 2) {
        const float2 rounded = unpack_pair<T>(pack_pair<T>(sums[i], sums[i + 1]));
        sums[i] = rounded.x;
        sums[i + 1] = rounded.y;
    }
}

/// With `Activates` for an ActivationEpilogue, and otherwise for a linear one. The math warps run all of it.
template <bool Activates>
struct ClusterSum {
    static constexpr int registers = 0;

    struct Shared {
        __device__ __forceinline__ void init(std::uint32_t /*patience*/) {}
    };

    template <class Kernel>
    static __device__ __forceinline__ void load(const SplitParams& /*params*/, const Work& /*work*/,
                                                StageCursor& /*stages*/) {}

    template <class Kernel>
    class Taking {
    public:
        using Tile = typename Kernel::Tile;
        using T = typename Kernel::Element;

        __device__ __forceinline__ Taking(const SplitParams& params, typename Kernel::Shared& shared,
                                          const typename Kernel::Scheduler& scheduler)
            : params_(params), scheduler_(scheduler), sums_(shared.stages.data()) {}

        __device__ __forceinline__ void prepare(const Work& /*work*/) {}
        __device__ __forceinline__ void meanwhile() {}
        __device__ __forceinline__ void flush() {}

        template <std::size_t Count>
        __device__ __forceinline__ void take(std::array<float, Count>& sums, StageCursor& /*stages*/) {
            if (!Activates && params_.splits.are_rounded) {
                round_sums<T>(sums);
            }
            sums_.store(sums);
        }

        __device__ __forceinline__ void after(const Work& work) {
            const Axis::Place tile = Tile::rows_of(params_.source.axes, work);
            const int begin = scheduler_.split() * params_.rows_per_split;
            const SummedRows rows{.tile_row = tile.offset,
                                  .begin = begin,
                                  .end = min(begin + params_.rows_per_split, tile.end - tile.offset),
                                  .columns = params_.source.axes.n.locate(work.first_panel),
                                  .splits = params_.splits.count,
                                  .first_block = scheduler_.pairing().place,
                                  .block_step = params_.pairing,
                                  .zero = params_.splits.zero};
            sums_.share([&] {
                if constexpr (Activates) {
                    visit_for_epilogue<T>(params_.activation, [&](const auto& activate) {
                        sums_.finish_activation<T>(rows, params_.outputs, params_.forward, activate);
                    });
                } else {
                    sums_.finish_linear<T>(rows, params_.outputs[rows.columns.tile], params_.accumulate);
                }
            });
        }

    private:
        const SplitParams& params_;
        const typename Kernel::Scheduler& scheduler_;
        PartialSums sums_;
    };
};

}  // namespace weft::detail::sm90

#pragma once

// The streaming kernel. The weights are the first operand of its products, so that they can be widened in
// registers, and so that few rows of input waste nothing. A block computes one tile:
//
//   math      8 warps   run a main loop, and then add up the cluster's partial sums and finish them
//   loader    1 warp    fills the pipeline stages
//   staging   3 warps   fill the windows of scales

#include "gemm/sm90/device/main_loop.cuh"
#include "gemm/sm90/epilogues/partial_sums.cuh"
#include "gemm/sm90/streaming/loader.cuh"
#include "gemm/sm90/streaming/loops.cuh"

namespace weft::detail::sm90 {

template <class T, bool IsTall>
class StreamingKernel {
public:
    static __device__ __forceinline__ void run(const StreamingParams& params) {
        extern __shared__ __align__(1024) std::byte dynamic_shared[];
        Header& header = *reinterpret_cast<Header*>(dynamic_shared);
        RowTables& tables = *reinterpret_cast<RowTables*>(dynamic_shared + params.tables_offset);
        const Pairing alone{
            .blocks = 1, .first = static_cast<int>(blockIdx.x), .place = 0, .shares_b = false};
        const int warp = __shfl_sync(whole_warp, static_cast<int>(threadIdx.x) / warp_size, 0);
        if (threadIdx.x == 0) {
            header.stages.init(params.layout, alone, 0);
            header.windows.init();
            publish_barriers();
        } else if (warp == math_warps && is_elected()) {
            prefetch_map(&params.input);
        }
        __syncthreads();
        if (params.groups.begins != nullptr) {
            wait_for_previous_kernel();
        }
        const StreamedTile tile(params);
        if (tile.rows <= 0) {
            return;
        }

        StageCursor stages(params.layout, alone, header.stages);
        if (warp < math_warps) {
            set_registers<IsTall ? 224 : 96, registers_at_launch>();
            const WindowReader windows{params, header.windows, shared_address(tables.window(params, 0))};
            PartialSums sums(dynamic_shared + shared_header_bytes);
            fetch_epilogue_params(params);
            wait_for_previous_kernel();  // It may take longer than a barrier's wait is allowed to.
            multiply(params, tile, warp / 4, stages, windows, sums);
            finish(params, tile, sums);
            return;
        }
        set_registers<IsTall ? 56 : 48, registers_at_launch>();
        if (warp == math_warps) {
            const StreamLoader loader(params, tile);
            loader.prefetch();
            wait_for_previous_kernel();
            loader.run(stages, tables);
            allow_next_kernel();
            commit_copies();
            wait_for_copies<0>();
        } else if (params.loop != StreamingLoop::half) {
            const WindowWriter<T> writer(params, tile, tables);
            wait_for_previous_kernel();
            writer.run(header.windows);
        }
    }

private:
    static constexpr int registers_at_launch = IsTall ? 168 : 80;

    struct Header {
        StageBarriers stages;
        WindowBarriers windows;
    };
    static_assert(sizeof(Header) <= shared_header_bytes);

    /// Brings them into the constant cache now. Each line would else hold up the epilogue in turn.
    static __device__ __forceinline__ void fetch_epilogue_params(const StreamingParams& params) {
        constexpr std::size_t line_bytes = 64;
        const auto* words = reinterpret_cast<const std::uint32_t*>(&params);
        std::uint32_t any = 0;
#pragma unroll
        for (std::size_t byte = offsetof(StreamingParams, accumulate) / line_bytes * line_bytes;
             byte < sizeof(params); byte += line_bytes) {
            any |= words[byte / 4];
        }
        __nanosleep(any == UINT32_MAX ? 1 : 0);  // Any use that the compiler cannot drop.
    }

    /// Calls visit(the least height that holds the rows, as a type).
    template <std::size_t Index = IsTall ? 3 : 0, class Visit>
    static __device__ __forceinline__ void visit_height(int rows, const Visit& visit) {
        constexpr int height = std::get<Index>(streaming_heights);
        if constexpr (height == (IsTall ? most_swapped_rows : tallest_short_tile)) {
            visit(std::integral_constant<int, height>{});
        } else if (rows <= height) {
            visit(std::integral_constant<int, height>{});
        } else {
            visit_height<Index + 1>(rows, visit);
        }
    }

    /// The Tile and the Epilogue with which HalfLoop serves this kernel.
    template <int Rows>
    struct HalfParts : WholeBoxes {
        template <class Visit>
        static __device__ __forceinline__ void visit_width(const StreamingParams& /*params*/,
                                                           const Work& /*work*/, const Visit& visit) {
            visit(std::integral_constant<int, Rows>{});
        }
        template <class Visit>
        static __device__ __forceinline__ void visit_layouts(const StreamingParams& /*params*/,
                                                             const Visit& visit) {
            visit(std::true_type{}, std::true_type{});
        }
        __device__ __forceinline__ void prepare(const Work& /*work*/) {}
        __device__ __forceinline__ void meanwhile() {}
        __device__ __forceinline__ void take(const std::array<float, Rows / 2>& own,
                                             StageCursor& /*stages*/) {
            sums.store(own);
        }

        PartialSums& sums;
    };

    static __device__ __forceinline__ void multiply(const StreamingParams& params, const StreamedTile& tile,
                                                    int warpgroup, StageCursor& stages,
                                                    const WindowReader& windows, PartialSums& sums) {
        const int steps = tile.steps;
        visit_height(tile.rows, [&](auto height) __attribute__((always_inline)) {
            constexpr int rows = decltype(height)::value;
            const auto run_widened = [&](auto widen) __attribute__((always_inline)) {
                std::array<float, rows / 2> own;
                multiply_widened<T, decltype(widen), rows>(params, steps, stages, windows, own);
                sums.store(own);
            };
            if (params.loop == StreamingLoop::int4) {
                run_widened(WidenInt4<T, StreamingLoop::int4>{});
            } else if (params.loop == StreamingLoop::int4_fine_scales) {
                run_widened(WidenInt4<T, StreamingLoop::int4_fine_scales>{});
            } else if (params.loop == StreamingLoop::int4_short_blocks) {
                run_widened(WidenInt4<T, StreamingLoop::int4_short_blocks>{});
            } else if (params.loop == StreamingLoop::fp4) {
                run_widened(WidenFp4<T>{});
            } else if (params.loop == StreamingLoop::fp8_weights) {
                run_widened(WidenFp8<T>{});
            } else if (params.loop == StreamingLoop::fp8) {
                if constexpr (rows <= tallest_fp8_tile) {
                    std::array<float, rows / 2> own;
                    multiply_fp8<rows>(params, steps, warpgroup, stages, windows, own);
                    sums.store(own);
                }
            } else if constexpr (!IsTall) {
                HalfParts<rows> parts{{}, sums};
                HalfLoop<T>::template multiply<HalfParts<rows>>(params, Work{.steps = steps}, warpgroup,
                                                                stages, parts);
            }
        });
    }

    static __device__ __forceinline__ void finish(const StreamingParams& params, const StreamedTile& tile,
                                                  const PartialSums& sums) {
        const int share = ceil_div(tile.rows, params.splits);
        const int first = static_cast<int>(blockIdx.x) * share;
        const SummedRows rows{.tile_row = tile.first_row,
                              .begin = first,
                              .end = min(first + share, tile.rows),
                              .columns = tile.columns,
                              .splits = params.splits,
                              .group = tile.group};
        sums.share([&] {
            if (!params.forward.output) {
                sums.finish_linear<T>(rows, params.outputs[tile.columns.tile], params.accumulate);
            } else {
                visit_for_epilogue<T>(params.activation, [&](const auto& activate) {
                    sums.finish_activation<T>(rows, params.outputs, params.forward, activate);
                });
            }
        });
    }
};

template <class T, bool IsTall>
__global__ void __launch_bounds__(streaming_threads, IsTall ? 1 : 2)
    streaming_kernel(const __grid_constant__ StreamingParams params) {
    StreamingKernel<T, IsTall>::run(params);
}

template <class T>
const void* streaming_kernel_for(bool is_tall) {
    return reinterpret_cast<const void*>(is_tall ? streaming_kernel<T, true> : streaming_kernel<T, false>);
}

}  // namespace weft::detail::sm90

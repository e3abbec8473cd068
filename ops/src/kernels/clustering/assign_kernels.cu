// Finds each row's best centre. The fused kernel keeps a block's rows in registers, streams all centres
// through shared memory, and reduces the tensor cores' results at once, so no score reaches memory.
//
// A dot product does not depend on the order of its terms. So each lane takes eight neighbouring columns of x
// and the same eight of a centre, as one 16-byte packet each, and hands them to two mma instructions as if
// they were the columns that those expect of it.

#include <cuda_pipeline_primitives.h>

#include "kernels/clustering/cuda_clustering.cuh"
#include "kernels/support/packed_rows.hpp"

namespace weft::detail {

namespace {

constexpr int lanes_per_row = 4;                            // Of x or of the centres.
constexpr int band_rows = warp_size / lanes_per_row;        // A warp's packets cover a band of rows,
constexpr int slice_columns = lanes_per_row * packet_size;  // over one slice of the columns.
constexpr int most_slices = 8;                              // What the registers hold.

constexpr int assigning_threads = 256;
constexpr int warp_bands = 4;  // Of x.
constexpr int block_rows = assigning_threads / warp_size * warp_bands * band_rows;
constexpr int step_bands = 4;  // Of centres, scored at once.
constexpr int tile_bands = 8;  // Of centres, in one stage of shared memory.
constexpr int tile_centers = tile_bands * band_rows;
constexpr int stages = 3;

__host__ __device__ constexpr int tile_packets(int slices) {
    return tile_bands * slices * warp_size;
}

/// The best of `Lanes` neighbouring lanes.
template <int Lanes>
__device__ __forceinline__ BestScore best_of_lanes(BestScore best) {
#pragma unroll
    for (int distance = 1; distance < Lanes; distance *= 2) {
        best.merge({__shfl_xor_sync(whole_warp, best.score, distance),
                    __shfl_xor_sync(whole_warp, best.cluster, distance)});
    }
    return best;
}

/// A lane's packet of a 16-bit matrix with whole, aligned packets. Columns past the end are 0, and rows past
/// the end repeat the last, so that a padding centre ties with a real one and loses.
__device__ __forceinline__ uint4 lane_packet(const MatrixRef& matrix, PacketGrid size, std::int64_t band,
                                             int slice, int lane) {
    const std::int64_t row = band * band_rows + lane / lanes_per_row;
    const int column = slice * slice_columns + lane % lanes_per_row * packet_size;
    const PacketPosition at{row < size.rows ? row : size.rows - 1, column, packet_size};
    return column < size.columns ? PackedAccess<Float16>::load(matrix, at) : uint4{};
}

/// Lays the centres out as [band][slice][lane], the order in which warps read them.
__global__ void arrange_centers_kernel(MatrixRef centers, PacketGrid size, int slices, uint4* arranged,
                                       std::int64_t packets) {
    for_each_item(packets, [&](std::int64_t packet) {
        arranged[packet] =
            lane_packet(centers, size, packet / warp_size / slices,
                        static_cast<int>(packet / warp_size % slices), static_cast<int>(packet % warp_size));
    });
}

/// sums += two bands of x times one band of centres, over 16 columns. A lane's sums are those of its row in
/// the upper band with centres 2 (lane % 4) and the next, and then the same for the lower band.
template <class T>
__device__ __forceinline__ void multiply_add(float (&sums)[4], uint2 upper, uint2 lower, uint2 centers) {
#define WEFT_MMA(TYPE)                                                         \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(centers.x), "r"(centers.y))
    if constexpr (std::is_same_v<T, BFloat16>) {
        WEFT_MMA("bf16");
    } else {
        WEFT_MMA("f16");
    }
#undef WEFT_MMA
}

__device__ __forceinline__ uint2 half_of(uint4 packet, int half) {
    return half == 0 ? uint2{packet.x, packet.y} : uint2{packet.z, packet.w};
}

/// Scores a warp's rows against step_bands bands of centres. `packets` and `first_center` are this lane's.
template <class T, int Slices>
__device__ __forceinline__ void score_step(const uint4 (&rows)[warp_bands][Slices], const uint4* packets,
                                           std::int32_t first_center, BestScore (&best)[warp_bands]) {
    float sums[step_bands][warp_bands / 2][4] = {};
#pragma unroll
    for (int slice = 0; slice < Slices; ++slice) {
        uint4 centers[step_bands];
#pragma unroll
        for (int band = 0; band < step_bands; ++band) {
            centers[band] = packets[(band * Slices + slice) * warp_size];
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
            for (int pair = 0; pair < warp_bands / 2; ++pair) {
#pragma unroll
                for (int band = 0; band < step_bands; ++band) {
                    multiply_add<T>(sums[band][pair], half_of(rows[2 * pair][slice], half),
                                    half_of(rows[2 * pair + 1][slice], half), half_of(centers[band], half));
                }
            }
        }
    }
#pragma unroll
    for (int band = 0; band < step_bands; ++band) {
#pragma unroll
        for (int i = 0; i < 2 * warp_bands; ++i) {
            best[i / 2].consider(sums[band][i / 4][i % 4], first_center + band * band_rows + i % 2);
        }
    }
}

template <class T, int Slices>
__global__ void __launch_bounds__(assigning_threads)
    assign_kernel(MatrixRef x, PacketGrid size, const uint4* arranged, int clusters, AssignmentsRef output) {
    extern __shared__ uint4 staged[];  // [stages][tile_packets]
    constexpr int packets = tile_packets(Slices);
    const int tiles = ceil_div(clusters, tile_centers);
    const int lane = static_cast<int>(threadIdx.x % warp_size);

    // Past the last tile it commits an empty batch, so that one count of batches in flight always holds.
    const auto start_loading = [&](int tile) {
        if (tile < tiles) {
            const uint4* source = arranged + std::int64_t{tile} * packets + threadIdx.x;
            uint4* destination = staged + tile % stages * packets + threadIdx.x;
#pragma unroll
            for (int packet = 0; packet < packets; packet += assigning_threads) {
                __pipeline_memcpy_async(destination + packet, source + packet, sizeof(uint4));
            }
        }
        __pipeline_commit();
    };
    for (int tile = 0; tile < stages - 1; ++tile) {
        start_loading(tile);
    }

    const std::int64_t first_band =
        (std::int64_t{blockIdx.x} * assigning_threads + threadIdx.x) / warp_size * warp_bands;
    uint4 rows[warp_bands][Slices];
#pragma unroll
    for (int band = 0; band < warp_bands; ++band) {
#pragma unroll
        for (int slice = 0; slice < Slices; ++slice) {
            rows[band][slice] = lane_packet(x, size, first_band + band, slice, lane);
        }
    }

    BestScore best[warp_bands];
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
        __pipeline_wait_prior(stages - 2);
        __syncthreads();  // This tile has landed, and no warp still reads the stage of the one before.
        start_loading(tile + stages - 1);
#pragma unroll
        for (int band = 0; band < tile_bands; band += step_bands) {
            score_step<T, Slices>(rows, staged + tile % stages * packets + band * Slices * warp_size + lane,
                                  tile * tile_centers + band * band_rows + lane % lanes_per_row * 2, best);
        }
    }

#pragma unroll
    for (int band = 0; band < warp_bands; ++band) {
        BestScore winner = best_of_lanes<lanes_per_row>(best[band]);
        winner.cluster = min(winner.cluster, clusters - 1);
        const std::int64_t row = (first_band + band) * band_rows + lane / lanes_per_row;
        if (lane % lanes_per_row == 0 && row < size.rows) {
            output.set(row, winner);
        }
    }
}

template <int Slices>
void launch_assign(const TensorView& x, const TensorView& centers, const Assignments& best, Stream& stream) {
    static_assert(tile_packets(Slices) % assigning_threads == 0);
    const std::int64_t packets = ceil_div(centers.size(0), tile_centers) * tile_packets(Slices);
    const Buffer arranged(packets * std::int64_t{sizeof(uint4)}, stream);
    launch_checked("k-means: arranging the centres", packets, stream, arrange_centers_kernel,
                   MatrixRef(centers), PacketGrid{centers.size(0), centers.size(1)}, Slices,
                   static_cast<uint4*>(arranged.data()), packets);

    // At most 96 KiB, which every GPU from sm_80 has.
    constexpr int shared_bytes = stages * tile_packets(Slices) * sizeof(uint4);
    auto* kernel =
        x.dtype() == DType::bf16 ? assign_kernel<BFloat16, Slices> : assign_kernel<Float16, Slices>;
    const CurrentGpu current(stream.device());
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
               "k-means: reserving shared memory", stream.device());
    kernel<<<static_cast<unsigned>(ceil_div(x.size(0), block_rows)), assigning_threads, shared_bytes,
             cuda_handle(stream)>>>(MatrixRef(x), PacketGrid{x.size(0), x.size(1)},
                                    static_cast<const uint4*>(arranged.data()),
                                    static_cast<int>(centers.size(0)), AssignmentsRef(best));
    check_cuda(cudaGetLastError(), "k-means: assigning rows", stream.device());
}

__global__ void pick_best_kernel(const float* scores, std::int64_t rows, int clusters,
                                 AssignmentsRef output) {
    for_each_warp_row(rows, [&](std::int64_t row, int lane) {
        BestScore best;
#pragma unroll 16
        for (int cluster = lane; cluster < clusters; cluster += warp_size) {
            best.consider(scores[row * clusters + cluster], cluster);
        }
        best = best_of_lanes<warp_size>(best);
        if (lane == 0) {
            output.set(row, best);
        }
    });
}

}  // namespace

bool CudaClusteringKernels::assign_fused(const TensorView& x, const TensorView& centers,
                                         const Assignments& best, Stream& stream) const {
    const std::int64_t slices = ceil_div(x.size(1), slice_columns);
    if (!are_packed_halves({x, centers}) || slices > most_slices) {
        return false;
    }
    auto* launch = slices <= 2   ? launch_assign<2>
                   : slices <= 4 ? launch_assign<4>
                                 : launch_assign<most_slices>;
    launch(x, centers, best, stream);
    return true;
}

void CudaClusteringKernels::pick_best(const TensorView& scores, const Assignments& best,
                                      Stream& stream) const {
    launch_checked("k-means: picking the best scores", scores.size(0) * warp_size, stream, pick_best_kernel,
                   static_cast<const float*>(scores.data()), scores.size(0), static_cast<int>(scores.size(1)),
                   AssignmentsRef(best));
}

std::shared_ptr<ClusteringKernels> ClusteringKernels::for_cuda(const Device& /*device*/) {
    return std::make_shared<CudaClusteringKernels>();
}

}  // namespace weft::detail

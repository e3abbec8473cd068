#pragma once

#include "kernels/routing/row_move.hpp"
#include "kernels/support/packet_access.cuh"

namespace weft::detail {

constexpr int row_move_warps = 16;

/// A warp takes a row, with up to 4 KiB in flight. Rows are whole, aligned Words.
template <class Word>
__global__ void __launch_bounds__(row_move_warps* warp_size)
    row_move_kernel(const __grid_constant__ RowMove job) {
    constexpr int batch = 8;
    const auto lane = static_cast<int>(threadIdx.x % warp_size);
    const std::int64_t words = job.row_bytes / std::int64_t{sizeof(Word)};
    const bool copies = job.source != nullptr;
    for (std::int64_t row = blockIdx.x * row_move_warps + threadIdx.x / warp_size; row < job.rows;
         row += gridDim.x * row_move_warps) {
        bool is_named = false;
        Warp::for_each(job.top_k, [&](int slot) { is_named = is_named || job.names_expert(row, slot); });
        if ((__any_sync(whole_warp, is_named ? 1 : 0) != 0) != copies) {
            continue;
        }
        const std::int64_t end = (row + 1) * words;
#pragma unroll 1
        for (std::int64_t first = row * words + lane; first < end; first += batch * warp_size) {
            Word values[batch]{};
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (const int step = i * warp_size; copies && first + step < end) {
                    values[i] = __ldcg(reinterpret_cast<const Word*>(job.source) + first + step);
                }
            }
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (const int step = i * warp_size; first + step < end) {
                    reinterpret_cast<Word*>(job.target)[first + step] = values[i];
                }
            }
        }
    }
}

}  // namespace weft::detail

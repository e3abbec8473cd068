// Passes over the logits. A block takes a row, and its threads take the row's packets in turn.

#include "kernels/vocabulary/cuda_vocabulary.cuh"
#include "kernels/vocabulary/join_block.cuh"

namespace weft::detail {

namespace {

/// Calls visit(position, values) for this thread's packets of a row.
template <class Access, class Visit>
__device__ __forceinline__ void for_each_packet(const MatrixRef& logits, PacketGrid grid, std::int64_t row,
                                                const Visit& visit) {
    constexpr bool is_packed = !std::is_same_v<Access, AnyAccess>;
    constexpr int loads_in_flight = is_packed ? 4 : 2;
    constexpr int step = elementwise_threads * packet_size;
    const auto position = [&](std::int64_t column) {
        return is_packed ? PacketPosition{row, column, packet_size} : grid.at(row, column);
    };
    for (std::int64_t first = std::int64_t{threadIdx.x} * packet_size; first < grid.columns;
         first += loads_in_flight * step) {
        typename Access::Raw loaded[loads_in_flight]{};
#pragma unroll
        for (int i = 0; i < loads_in_flight; ++i) {
            if (const std::int64_t column = first + i * step; column < grid.columns) {
                loaded[i] = Access::load(logits, position(column));
            }
        }
#pragma unroll
        for (int i = 0; i < loads_in_flight; ++i) {
            if (const std::int64_t column = first + i * step; column < grid.columns) {
                visit(position(column), Access::widen(loaded[i]));
            }
        }
    }
}

/// Calls visit(row) with the whole block, in a launch over rows * elementwise_threads threads.
template <class Visit>
__device__ __forceinline__ void for_each_block_row(std::int64_t rows, const Visit& visit) {
    for (std::int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
        visit(row);
    }
}

template <class Access>
__global__ void summarize_kernel(LossRows rows, MatrixRef logits, PacketGrid grid) {
    for_each_block_row(grid.rows, [&](std::int64_t token) {
        LogitSums<float> sums;
        for_each_packet<Access>(logits, grid, token,
                                [&](PacketPosition at, const Packet& values) { sums.add(values, at.count); });
        sums = join_block(sums,
                          [](LogitSums<float>& into, const LogitSums<float>& other) { into.merge(other); });
        if (threadIdx.x == 0) {
            const std::int64_t place = rows.targets.place_of(token);
            rows.summary(rows.rank, token) = {sums, place < 0 ? 0 : logits.get(token, place)};
        }
    });
}

__global__ void finish_losses_kernel(LossRows rows, MatrixRef losses) {
    for_each_item(rows.tokens,
                  [&](std::int64_t token) { *losses.address<float>(token, 0) = rows.finish(token); });
}

/// A thread writes only the elements that it has read, so d_logits may be the logits.
template <class Access>
__global__ void logit_gradients_kernel(LossRows rows, MatrixRef logits, PacketGrid grid, MatrixRef d_losses,
                                       MatrixRef d_logits) {
    for_each_block_row(grid.rows, [&](std::int64_t token) {
        const LogitGradient gradient = rows.gradient(token, *d_losses.address<float>(token, 0));
        for_each_packet<Access>(logits, grid, token, [&](PacketPosition at, Packet values) {
#pragma unroll
            for (int i = 0; i < packet_size; ++i) {
                values[i] = gradient(values[i], at.column + i);
            }
            Access::store(d_logits, at, values);
        });
    });
}

template <class Access>
__global__ void best_keys_kernel(MatrixRef logits, PacketGrid grid, std::int64_t first_id, float sign,
                                 std::int64_t* keys) {
    const auto keep_larger = [](std::int64_t& best, std::int64_t key) { best = key > best ? key : best; };
    for_each_block_row(grid.rows, [&](std::int64_t token) {
        std::int64_t best = lowest_key;
        for_each_packet<Access>(logits, grid, token, [&](PacketPosition at, const Packet& values) {
#pragma unroll
            for (int i = 0; i < packet_size; ++i) {
                if (i < at.count) {
                    keep_larger(best, ranking_key(sign * values[i], first_id + at.column + i));
                }
            }
        });
        best = join_block(best, keep_larger);
        if (threadIdx.x == 0) {
            keys[token] = best;
        }
    });
}

__global__ void ids_of_keys_kernel(const std::int64_t* keys, std::int64_t tokens, IdsRef ids) {
    for_each_item(tokens, [&](std::int64_t token) { ids.set(token, id_of_key(keys[token])); });
}

PacketGrid grid_of(const TensorView& logits) {
    return {logits.size(0), logits.size(1)};
}

std::int64_t block_per_row(const TensorView& logits) {
    return logits.size(0) * elementwise_threads;
}

}  // namespace

void CudaVocabularyKernels::summarize(const LossRows& rows, const TensorView& logits, Stream& stream) const {
    visit_access(logits.dtype(), are_packed_halves({logits}), [&](auto access) {
        launch_checked("cross-entropy: summing logits", block_per_row(logits), stream,
                       summarize_kernel<decltype(access)>, rows, MatrixRef(logits), grid_of(logits));
    });
}

void CudaVocabularyKernels::finish_losses(const LossRows& rows, const TensorView& losses,
                                          Stream& stream) const {
    launch_checked("cross-entropy: joining the ranks' sums", rows.tokens, stream, finish_losses_kernel, rows,
                   MatrixRef(losses));
}

void CudaVocabularyKernels::logit_gradients(const LossRows& rows, const TensorView& logits,
                                            const TensorView& d_losses, const TensorView& d_logits,
                                            Stream& stream) const {
    visit_access(logits.dtype(), are_packed_halves({logits, d_logits}), [&](auto access) {
        launch_checked("cross-entropy: the logits' gradient", block_per_row(logits), stream,
                       logit_gradients_kernel<decltype(access)>, rows, MatrixRef(logits), grid_of(logits),
                       MatrixRef(d_losses), MatrixRef(d_logits));
    });
}

void CudaVocabularyKernels::best_keys(const TensorView& logits, std::int64_t first_id, bool negated,
                                      const TensorView& keys, Stream& stream) const {
    visit_access(logits.dtype(), are_packed_halves({logits}), [&](auto access) {
        launch_checked("argmax: ranking logits", block_per_row(logits), stream,
                       best_keys_kernel<decltype(access)>, MatrixRef(logits), grid_of(logits), first_id,
                       negated ? -1.0F : 1.0F, static_cast<std::int64_t*>(keys.data()));
    });
}

void CudaVocabularyKernels::ids_of_keys(const TensorView& keys, const TensorView& ids, Stream& stream) const {
    launch_checked("argmax: writing ids", keys.size(0), stream, ids_of_keys_kernel,
                   static_cast<const std::int64_t*>(keys.data()), keys.size(0), IdsRef(ids));
}

}  // namespace weft::detail

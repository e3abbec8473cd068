// The summary and the gradient of whole rows of logits, in one pass over memory.
//
// A block takes rows in turn. While it reads and sums one, it writes the gradient of the one before, so loads
// and stores never pause. Between the two a row waits on the SM: its first batches in shared memory, and its
// last in registers. Only batches that fit in neither are read again. Each thread keeps to its own packets,
// and sums them in the order of summarize_kernel.

#include "kernels/vocabulary/cuda_vocabulary.cuh"
#include "kernels/vocabulary/join_block.cuh"

namespace weft::detail {

namespace {

/// What a block loads at once. While it works on a batch, the next is on its way to registers, and the one
/// after that to L2.
constexpr int row_batch_bytes = 32 << 10;

template <class Logit>
constexpr int row_batch_columns = row_batch_bytes / sizeof(Logit);

struct WholeRows {
    LossRows rows;
    MatrixRef logits;
    MatrixRef d_losses;
    MatrixRef d_logits;  ///< May be the logits.
    int columns;
    int batches;         ///< Of a row.
    int shared_batches;  ///< Fewer than `batches`.
};

/// A thread's packets of one batch. Only a row's last batch may reach past its end, and `IsLast` says so.
template <class Logit>
struct RowBatch {
    using Access = PackedAccess<Logit>;
    static constexpr int step = elementwise_threads * packet_size;
    static constexpr int size = row_batch_columns<Logit> / step;
    static constexpr int words = sizeof(typename Access::Raw) * size / sizeof(uint4);

    static __device__ __forceinline__ int first_column(int batch) {
        return batch * row_batch_columns<Logit> + static_cast<int>(threadIdx.x) * packet_size;
    }

    __device__ __forceinline__ void load(const WholeRows& job, std::int64_t token, int batch) {
        const int first = first_column(batch);
        const auto* source = Access::address(job.logits, {token, first, packet_size});
#pragma unroll
        for (int i = 0; i < size; ++i) {
            if (i * step < job.columns - first) {
                packets[i] = source[i * elementwise_threads];
            }
        }
    }

    /// Brings a batch into L2, a line for each thread. Batches past a row's last are those of the block's
    /// next.
    static __device__ __forceinline__ void prefetch(const WholeRows& job, std::int64_t token, int batch) {
        if (batch >= job.batches) {
            batch -= job.batches;
            token += gridDim.x;
        }
        const int column = batch * row_batch_columns<Logit> +
                           static_cast<int>(threadIdx.x) * (row_batch_columns<Logit> / elementwise_threads);
        if (token < job.rows.tokens && column < job.columns) {
            prefetch_line(Access::address(job.logits, {token, column, packet_size}));
        }
    }

    __device__ __forceinline__ void put(uint4* shared, int batch) const {
        const auto bits = bits_as<std::array<uint4, words>>(packets);
#pragma unroll
        for (int i = 0; i < words; ++i) {
            shared[(batch * words + i) * elementwise_threads + threadIdx.x] = bits[i];
        }
    }

    __device__ __forceinline__ void take(const uint4* shared, int batch) {
        std::array<uint4, words> bits;
#pragma unroll
        for (int i = 0; i < words; ++i) {
            bits[i] = shared[(batch * words + i) * elementwise_threads + threadIdx.x];
        }
        packets = bits_as<decltype(packets)>(bits);
    }

    template <bool IsPacked, bool IsLast>
    __device__ __forceinline__ void add_to(LogitSums<float>& sums, const WholeRows& job, int batch) const {
#pragma unroll
        for (int i = 0; i < size; ++i) {
            const int count = job.columns - first_column(batch) - i * step;
            if (!IsLast || count >= packet_size) {
                sums.add</*RoundsRescaled=*/!IsPacked>(Access::widen(packets[i]), packet_size);
            } else if (!IsPacked && count > 0) {
                sums.add</*RoundsRescaled=*/true>(Access::widen(packets[i]), count);
            }
        }
    }

    /// As if no column were the target.
    template <class Gradient, bool IsLast>
    __device__ __forceinline__ void store_gradient(const LogitGradient& gradient, const WholeRows& job,
                                                   std::int64_t token, int batch) const {
        const int first = first_column(batch);
        uint4* destination = PackedAccess<Gradient>::address(job.d_logits, {token, first, packet_size});
        visit_flag(gradient.is_ignored, [&](auto is_ignored) {
#pragma unroll
            for (int i = 0; i < size; ++i) {
                if (!IsLast || i * step < job.columns - first) {
                    Packet values = Access::widen(packets[i]);
#pragma unroll
                    for (float& value : values) {
                        value = is_ignored ? 0 : gradient.with_share(value, gradient.other_share);
                    }
                    destination[i * elementwise_threads] = pack<Gradient>(values);
                }
            }
        });
    }

    std::array<typename Access::Raw, size> packets{};
};

/// `IsPacked` says whether summarize_kernel would take these logits as packed halves.
template <class Logit, class Gradient, bool IsPacked>
__global__ void __launch_bounds__(elementwise_threads) whole_rows_kernel(const WholeRows job) {
    extern __shared__ uint4 waiting_batches[];
    __shared__ Softmax joined;
    const std::int64_t tokens = job.rows.tokens;
    const int last = job.batches - 1;
    RowBatch<Logit> next;
    next.load(job, blockIdx.x, 0);

    // Of the row before.
    RowBatch<Logit> last_batch;
    LogitGradient gradient{};
    float target_logit = 0;

    // The first round only sums, and the last only writes.
    for (std::int64_t token = blockIdx.x; token < tokens + gridDim.x; token += gridDim.x) {
        const std::int64_t before = token - gridDim.x;
        const bool is_summing = token < tokens;
        const bool is_writing = before >= 0;
        LogitSums<float> sums;
        LogitGradient next_gradient{};
        float next_target_logit = 0;
        if (is_summing) {
            next_gradient = job.rows.gradient(token, *job.d_losses.address<float>(token, 0), {0, 1});
            if (threadIdx.x == 0 && next_gradient.target_column >= 0) {
                next_target_logit =
                    static_cast<float>(*job.logits.address<Logit>(token, next_gradient.target_column));
            }
        }

#pragma unroll 1
        for (int batch = 0; batch < last; ++batch) {
            const RowBatch<Logit> current = next;
            if (is_summing) {
                next.load(job, token, batch + 1);
                RowBatch<Logit>::prefetch(job, token, batch + 2);
            }
            RowBatch<Logit> old;
            if (batch < job.shared_batches) {
                old.take(waiting_batches, batch);
                current.put(waiting_batches, batch);
            } else if (is_writing) {
                old.load(job, before, batch);
            }
            if (is_summing) {
                current.template add_to<IsPacked, false>(sums, job, batch);
            }
            if (is_writing) {
                old.template store_gradient<Gradient, false>(gradient, job, before, batch);
            }
        }
        const RowBatch<Logit> current = next;
        if (token + gridDim.x < tokens) {
            next.load(job, token + gridDim.x, 0);
            RowBatch<Logit>::prefetch(job, token, last + 2);
        }
        if (is_writing) {
            last_batch.template store_gradient<Gradient, true>(gradient, job, before, last);
        }
        if (is_summing) {
            current.template add_to<IsPacked, true>(sums, job, last);
        }
        last_batch = current;

        // Its barriers also put the target's gradient after the rest of the row.
        sums = join_block(sums,
                          [](LogitSums<float>& into, const LogitSums<float>& other) { into.merge(other); });
        if (threadIdx.x == 0) {
            joined = {sums.largest, sums.exponentials};
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            if (is_summing) {
                job.rows.summary(0, token) = {sums, next_target_logit};
            }
            if (is_writing && gradient.target_column >= 0) {
                *job.d_logits.address<Gradient>(before, gradient.target_column) =
                    static_cast<Gradient>(gradient(target_logit, gradient.target_column));
            }
        }
        gradient = next_gradient;
        gradient.largest = joined.largest;
        gradient.inverse_sum = 1 / joined.exponentials;
        target_logit = next_target_logit;
    }
}

template <class Logit, class Gradient>
void launch_whole_rows(WholeRows job, Stream& stream) {
    constexpr int static_bytes = 1024;  // An upper bound.
    constexpr const char* purpose = "cross-entropy: the losses and gradients of whole rows";
    const Device& device = stream.device();
    const CurrentGpu current(device);
    const auto kernel = job.columns % packet_size == 0 ? whole_rows_kernel<Logit, Gradient, is_half<Logit>>
                                                       : whole_rows_kernel<Logit, Gradient, false>;
    const int most_bytes = gpu_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - static_bytes;
    job.batches = ceil_div(job.columns, row_batch_columns<Logit>);
    job.shared_batches = std::min(job.batches - 1, most_bytes / row_batch_bytes);
    const int shared_bytes = job.shared_batches * row_batch_bytes;
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes), purpose,
               device);
    int per_sm = 0;
    check_cuda(
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, elementwise_threads, shared_bytes),
        purpose, device);
    const std::int64_t blocks = std::min<std::int64_t>(
        job.rows.tokens, per_sm * gpu_attribute(cudaDevAttrMultiProcessorCount, device));
    kernel<<<static_cast<unsigned>(blocks), elementwise_threads, shared_bytes, cuda_handle(stream)>>>(job);
    check_cuda(cudaGetLastError(), purpose, device);
}

}  // namespace

void CudaVocabularyKernels::losses_and_gradients(const LossRows& rows, const TensorView& logits,
                                                 const TensorView& d_losses, const TensorView& losses,
                                                 const TensorView& d_logits, Stream& stream) const {
    // A short row leaves too little in flight, and the kernel counts columns in 32 bits.
    const std::int64_t columns = logits.size(1);
    if (d_logits.dtype() == DType::f32 || columns * size_of(logits.dtype()) < row_batch_bytes ||
        columns > 1 << 30) {
        VocabularyKernels::losses_and_gradients(rows, logits, d_losses, losses, d_logits, stream);
        return;
    }
    const WholeRows job{
        rows, MatrixRef(logits), MatrixRef(d_losses), MatrixRef(d_logits), static_cast<int>(columns), 0, 0};
    const auto launch = [&](auto half) {
        using Half = decltype(half);
        (logits.dtype() == DType::f32 ? launch_whole_rows<float, Half>
                                      : launch_whole_rows<Half, Half>)(job, stream);
    };
    d_logits.dtype() == DType::bf16 ? launch(BFloat16{}) : launch(Float16{});
    finish_losses(rows, losses, stream);
}

}  // namespace weft::detail

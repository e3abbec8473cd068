// Sinkhorn's passes over x. In each, neighbouring lanes read neighbouring columns.

#include <algorithm>

#include "kernels/clustering/cuda_clustering.cuh"

namespace weft::detail {

namespace {

constexpr int chunk_terms = 128;

/// Calls visit(term, exponent) for a line's terms from `term` up to `end`, in steps of `Step`.
template <int Step, class T, class Visit>
__device__ __forceinline__ void for_each_term(const ExponentLines<T>& lines, std::int64_t line,
                                              std::int64_t term, std::int64_t end, const Visit& visit) {
    constexpr int loads_in_flight = 8;
    for (; term + (loads_in_flight - 1) * Step < end; term += loads_in_flight * Step) {
        T loaded[loads_in_flight];
#pragma unroll
        for (int i = 0; i < loads_in_flight; ++i) {
            loaded[i] = lines.load(line, term + i * Step);
        }
#pragma unroll
        for (int i = 0; i < loads_in_flight; ++i) {
            visit(term + i * Step, lines.exponent(loaded[i], term + i * Step));
        }
    }
    for (; term < end; term += Step) {
        visit(term, lines.at(line, term));
    }
}

/// A thread takes one column through one chunk of rows. `sums` is [chunks, columns].
template <class T>
__global__ void chunk_log_sums_kernel(ExponentLines<T> columns, std::int64_t chunks, double* sums) {
    for_each_item(chunks * columns.lines(), [&](std::int64_t item) {
        const std::int64_t begin = item / columns.lines() * chunk_terms;
        LogSum<float> sum;
        for_each_term<1>(columns, item % columns.lines(), begin,
                         std::min(begin + chunk_terms, columns.terms()),
                         [&](std::int64_t /*row*/, double exponent) { sum.add(exponent); });
        sums[item] = sum.value();
    });
}

/// A row's sum, by a whole warp. All lanes get the same bits.
template <class T>
__device__ __forceinline__ LogSum<float> row_log_sum(const ExponentLines<T>& rows, std::int64_t row,
                                                     int lane) {
    LogSum<float> sum;
    for_each_term<warp_size>(rows, row, lane, rows.terms(),
                             [&](std::int64_t /*column*/, double exponent) { sum.add(exponent); });
#pragma unroll
    for (int distance = 1; distance < warp_size; distance *= 2) {
        sum.add(__shfl_xor_sync(whole_warp, sum.largest, distance),
                __shfl_xor_sync(whole_warp, sum.sum, distance));
    }
    return {__shfl_sync(whole_warp, sum.largest, 0), __shfl_sync(whole_warp, sum.sum, 0)};
}

template <class T>
__global__ void row_log_sums_kernel(ExponentLines<T> rows, double* sums) {
    for_each_warp_row(rows.lines(), [&](std::int64_t row, int lane) {
        const LogSum<float> sum = row_log_sum(rows, row, lane);
        if (lane == 0) {
            sums[row] = sum.value();
        }
    });
}

/// A lane writes only the elements that it has read, so y may be x.
template <class T>
__global__ void row_shares_kernel(ExponentLines<T> rows, MatrixRef y) {
    for_each_warp_row(rows.lines(), [&](std::int64_t row, int lane) {
        const LogSum<float> sum = row_log_sum(rows, row, lane);
        for_each_term<warp_size>(rows, row, lane, rows.terms(), [&](std::int64_t column, double exponent) {
            *y.address<float>(row, column) = sum.share(exponent);
        });
    });
}

}  // namespace

void CudaClusteringKernels::log_sums_down(const Exponents& exponents, const TensorView& sums,
                                          Stream& stream) const {
    const std::int64_t chunks = std::max<std::int64_t>(ceil_div(exponents.x.size(0), chunk_terms), 1);
    const Tensor partials = chunks > 1 ? Tensor({chunks, sums.size(0)}, DType::f64, stream) : Tensor();
    auto* output = static_cast<double*>(partials ? partials.data() : sums.data());
    visit_lines(exponents, 0, [&]<class T>(const ExponentLines<T>& columns) {
        launch_checked("Sinkhorn: summing columns", chunks * columns.lines(), stream,
                       chunk_log_sums_kernel<T>, columns, chunks, output);
    });
    if (partials) {
        log_sums_down({partials}, sums, stream);
    }
}

void CudaClusteringKernels::log_sums_across(const Exponents& exponents, const TensorView& sums,
                                            Stream& stream) const {
    visit_lines(exponents, 1, [&]<class T>(const ExponentLines<T>& rows) {
        launch_checked("Sinkhorn: summing rows", rows.lines() * warp_size, stream, row_log_sums_kernel<T>,
                       rows, static_cast<double*>(sums.data()));
    });
}

void CudaClusteringKernels::shares_across(const Exponents& exponents, const TensorView& y,
                                          Stream& stream) const {
    visit_lines(exponents, 1, [&]<class T>(const ExponentLines<T>& rows) {
        launch_checked("Sinkhorn: scaling rows", rows.lines() * warp_size, stream, row_shares_kernel<T>, rows,
                       MatrixRef(y));
    });
}

}  // namespace weft::detail

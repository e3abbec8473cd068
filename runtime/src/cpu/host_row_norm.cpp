#include <numeric>
#include <vector>

#include "row_norm.hpp"

namespace weft::detail {

RowStatistics host_row_statistics(std::span<const float> row, const NormRef& norm) {
    // Each sum is one long chain, so it is kept in fp64.
    const auto count = static_cast<double>(row.size());
    RowStatistics statistics;
    if (norm.centers) {
        statistics.mean = static_cast<float>(std::accumulate(row.begin(), row.end(), 0.0) / count);
    }
    double squares = 0;
    for (const float x : row) {
        const double centered = x - statistics.mean;
        squares += centered * centered;
    }
    statistics.set_scale(static_cast<float>(squares / count), norm.epsilon);
    return statistics;
}

void host_normed_sum(std::span<const MatrixRef> terms, const NormedSum& job) {
    const NormRef& norm = job.norm;
    std::vector<MatrixRef> addends(terms.begin() + 1, terms.end());
    addends.insert(addends.end(), {job.bias, job.residual});
    std::erase_if(addends, [](const MatrixRef& addend) { return !addend; });

    std::vector<float> x(static_cast<std::size_t>(job.columns));
    for (std::int64_t row = 0; row < job.rows; ++row) {
        for (std::int64_t column = 0; column < job.columns; ++column) {
            float sum = terms.front().get(row, column);
            for (const MatrixRef& addend : addends) {
                sum += addend.get(row, column);
            }
            x[column] = visit_compute_type(job.sum_type(terms.front()), [sum](auto type) {
                return static_cast<float>(static_cast<decltype(type)>(sum));
            });
        }
        const RowStatistics statistics = host_row_statistics(x, norm);
        for (std::int64_t column = 0; column < job.columns; ++column) {
            if (job.total) {
                job.total.set(row, column, x[column]);
            }
            const float bias = norm.bias ? norm.bias.get(0, column) : 0;
            const float factor = norm.factor(norm.weight.get(0, column));
            norm.normed.set(row, column, statistics.normed(x[column], factor, bias));
        }
    }
}

}  // namespace weft::detail

// Norms on the CPU. Each sum is one long chain, so it is kept in fp64.

#include <algorithm>
#include <vector>

#include "kernels/norm/kernels.hpp"

namespace weft::detail {
namespace {

void host_norm_backward(const NormBackward& job, const TensorView& gradients) {
    const auto count = static_cast<std::size_t>(job.columns);
    std::vector<float> x(count);
    std::vector<float> g(count);
    std::vector<double> sums(2 * count);  // For the weight, then for the bias.
    for (std::int64_t row = 0; row < job.rows; ++row) {
        for (std::int64_t column = 0; column < job.columns; ++column) {
            x[column] = job.x.get(row, column);
        }
        const RowStatistics statistics = host_row_statistics(x, job.norm);
        double g_sum = 0;
        double projection_sum = 0;
        for (std::int64_t column = 0; column < job.columns; ++column) {
            const float d_normed = job.d_normed.get(row, column);
            const double standardized = statistics.standardized(x[column]);
            g[column] = d_normed * job.norm.factor(job.norm.weight.get(0, column));
            g_sum += g[column];
            projection_sum += g[column] * standardized;
            sums[column] += d_normed * standardized;
            sums[job.columns + column] += d_normed;
        }
        const auto mean = [count](double sum) {
            return static_cast<float>(sum / static_cast<double>(count));
        };
        const RowGradient gradient{job.norm.centers ? mean(g_sum) : 0, mean(projection_sum),
                                   statistics.scale};
        for (std::int64_t column = 0; (job.d_sum || job.d_x) && column < job.columns; ++column) {
            const float residual = job.residual_gradient ? job.residual_gradient.get(row, column) : 0;
            const float value = gradient.at(statistics.standardized(x[column]), g[column]) + residual;
            for (const MatrixRef* output : {&job.d_sum, &job.d_x}) {
                if (*output) {
                    output->set(row, column, value);
                }
            }
        }
    }
    std::transform(sums.begin(), sums.begin() + gradients.element_count(),
                   static_cast<float*>(gradients.data()), convert<float, double>);
}

class CpuNormKernels final : public NormKernels {
public:
    void forward(const NormTerms& terms, const NormedSum& job, Stream& stream) const override {
        stream.enqueue([=] { host_normed_sum(std::span(terms.matrices).first(terms.count), job); });
    }

    void backward(const NormBackward& job, const TensorView& gradients, Stream& stream) const override {
        stream.enqueue([=] { host_norm_backward(job, gradients); });
    }
};

}  // namespace

std::shared_ptr<NormKernels> NormKernels::for_cpu() {
    return std::make_shared<CpuNormKernels>();
}

}  // namespace weft::detail

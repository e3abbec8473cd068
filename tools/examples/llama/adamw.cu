#include <cmath>

#include "adamw.hpp"
#include "device.cuh"

namespace llama {
namespace {

using std::int64_t;

/// The sum of each run of values: at least one.
template <class T>
weft::Tensor sum_runs(const weft::TensorView& values, bool squares, weft::Stream& stream) {
    constexpr int64_t run = 256;
    const int64_t count = values.size(0);
    weft::Tensor sums({count / run + 1}, weft::DType::f64, stream);
    const T* input = data_of<T>(values);
    double* output = data_of<double>(sums);
    for_each(sums.size(0), stream, [=] ON_ANY_DEVICE(int64_t item) {
        double sum = 0;
        for (int64_t index = item * run; index < (item + 1) * run && index < count; ++index) {
            const double value = input[index];
            sum += squares ? value * value : value;
        }
        output[item] = sum;
    });
    return sums;
}

}  // namespace

weft::Tensor sum_of_squares(const weft::TensorView& values, weft::Stream& stream) {
    weft::Tensor sums = sum_runs<float>(values, true, stream);
    while (sums.size(0) > 1) {
        sums = sum_runs<double>(sums, false, stream);
    }
    return sums;
}

void adamw_step(const AdamWState& state, const weft::TensorView& gradients,
                const weft::TensorView& squared_norm, int64_t step, weft::Stream& stream,
                const AdamWOptions& options) {
    float* weights = data_of<float>(state.weights);
    float* first = data_of<float>(state.first_moments);
    float* second = data_of<float>(state.second_moments);
    const float* unclipped = data_of<float>(gradients);
    const double* squares = data_of<double>(squared_norm);
    const double first_correction = 1 - std::pow(options.first_decay, step);
    const double second_correction = 1 - std::pow(options.second_decay, step);
    for_each(gradients.size(0), stream, [=] ON_ANY_DEVICE(int64_t i) {
        const double gradient =
            unclipped[i] * std::fmin(1.0, options.largest_norm / (std::sqrt(*squares) + 1e-6));
        const double mean = gradient + options.first_decay * (first[i] - gradient);
        const double mean_square =
            gradient * gradient + options.second_decay * (second[i] - gradient * gradient);
        const double direction =
            mean / first_correction / (std::sqrt(mean_square / second_correction) + options.epsilon);
        first[i] = static_cast<float>(mean);
        second[i] = static_cast<float>(mean_square);
        weights[i] -=
            static_cast<float>(options.learning_rate * (direction + options.weight_decay * weights[i]));
    });
}

}  // namespace llama

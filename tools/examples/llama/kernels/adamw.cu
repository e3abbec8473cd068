#include <cmath>

#include "adamw.hpp"
#include "device.cuh"

namespace llama {
namespace {

using std::int64_t;
using weft::DType;
using weft::Tensor;

constexpr int packet = 4;

/// Each sum takes every 32nd packet of a stretch, so that a GPU's warp reads neighbours.
Tensor partial_squares(const weft::TensorView& values, weft::Stream& stream) {
    constexpr int64_t lanes = 32;
    constexpr int64_t stretch = 64 * lanes * packet;
    const int64_t count = values.size(0);
    Tensor sums({(count / stretch + 1) * lanes}, DType::f64, stream);
    float* input = data_of<float>(values);
    double* output = data_of<double>(sums);
    for_each(sums.size(0), stream, [=] ON_ANY_DEVICE(int64_t item) {
        const int64_t begin = item / lanes * stretch;
        const int64_t end = begin + stretch < count ? begin + stretch : count;
        double sum = 0;
        for (int64_t index = begin + item % lanes * packet; index < end; index += lanes * packet) {
            const Packet<float, packet> loaded = packet_at<packet>(input + index);
            for (const double value : loaded.at) {
                sum += value * value;
            }
        }
        output[item] = sum;
    });
    return sums;
}

Tensor sum_runs(const weft::TensorView& values, weft::Stream& stream) {
    constexpr int64_t run = 32;
    const int64_t count = values.size(0);
    Tensor sums({divide_up(count, run)}, DType::f64, stream);
    const double* input = data_of<double>(values);
    double* output = data_of<double>(sums);
    for_each(sums.size(0), stream, [=] ON_ANY_DEVICE(int64_t item) {
        double sum = 0;
        for (int64_t index = item * run; index < (item + 1) * run && index < count; ++index) {
            sum += input[index];
        }
        output[item] = sum;
    });
    return sums;
}

/// One f32: what clipping multiplies the gradient by.
Tensor clipping_factor(const double* squared_norm, double largest_norm, weft::Stream& stream) {
    Tensor result({1}, DType::f32, stream);
    float* factor = data_of<float>(result);
    for_each(1, stream, [=] ON_ANY_DEVICE(int64_t /*item*/) {
        *factor = static_cast<float>(std::fmin(1.0, largest_norm / (std::sqrt(*squared_norm) + 1e-6)));
    });
    return result;
}

}  // namespace

Tensor sum_of_squares(const weft::TensorView& values, weft::Stream& stream) {
    Tensor sums = partial_squares(values, stream);
    while (sums.size(0) > 1) {
        sums = sum_runs(sums, stream);
    }
    return sums;
}

void adamw_step(const AdamWState& state, const weft::TensorView& gradients,
                const weft::TensorView& squared_norm, int64_t step, weft::Stream& stream,
                const AdamWOptions& options) {
    const Tensor clipping = clipping_factor(data_of<double>(squared_norm), options.largest_norm, stream);
    const float* factor = data_of<float>(clipping);
    float* all_gradients = data_of<float>(gradients);
    float* all_weights = data_of<float>(state.weights);
    float* all_first = data_of<float>(state.first_moments);
    float* all_second = data_of<float>(state.second_moments);
    Bf16* all_rounded = data_of<Bf16>(state.rounded_weights);
    const auto first_share = static_cast<float>(1 - options.first_decay);
    const auto second_share = static_cast<float>(1 - options.second_decay);
    const auto first_correction = static_cast<float>(1 / (1 - std::pow(options.first_decay, step)));
    const auto second_correction = static_cast<float>(1 / (1 - std::pow(options.second_decay, step)));
    const auto rate = static_cast<float>(options.learning_rate);
    const auto decay = static_cast<float>(options.weight_decay);
    const auto epsilon = static_cast<float>(options.epsilon);

    for_each(gradients.size(0) / packet, stream, [=] ON_ANY_DEVICE(int64_t item) {
        const int64_t index = item * packet;
        const Packet<float, packet> unclipped = packet_at<packet>(all_gradients + index);
        Packet<float, packet> weights = packet_at<packet>(all_weights + index);
        Packet<float, packet> first = packet_at<packet>(all_first + index);
        Packet<float, packet> second = packet_at<packet>(all_second + index);
        Packet<Bf16, packet> rounded{};
        for (int i = 0; i < packet; ++i) {
            const float gradient = unclipped.at[i] * *factor;
            first.at[i] += first_share * (gradient - first.at[i]);
            second.at[i] += second_share * (gradient * gradient - second.at[i]);
            const float direction =
                first.at[i] * first_correction / (std::sqrt(second.at[i] * second_correction) + epsilon);
            weights.at[i] -= rate * (direction + decay * weights.at[i]);
            rounded.at[i] = Bf16(weights.at[i]);
        }
        packet_at<packet>(all_weights + index) = weights;
        packet_at<packet>(all_first + index) = first;
        packet_at<packet>(all_second + index) = second;
        if (all_rounded != nullptr) {
            packet_at<packet>(all_rounded + index) = rounded;
        }
    });
}

}  // namespace llama

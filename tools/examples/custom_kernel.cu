// A kernel of your own inside a pipeline: it works on one rank's rows while the next rank's travel.
// Without CUDA this file builds as plain C++.
//
//     mpirun -np 4 build/bin/weft-custom-kernel

#include <cstdint>
#include <cstdio>
#include <vector>

#include <weft/context.hpp>
#include <weft/copy.hpp>
#include <weft/error.hpp>
#include <weft/fill.hpp>
#include <weft/pipeline.hpp>

#ifdef __CUDACC__
#include <weft/cuda_interop.hpp>
#endif

namespace {

constexpr std::int64_t rows_per_rank = 512;
constexpr std::int64_t width = 256;

#ifdef __CUDACC__
/// One warp a row.
__global__ void sum_squares_kernel(const float* x, std::int64_t stride, float* sums) {
    float sum = 0;
    for (std::int64_t column = threadIdx.x; column < width; column += warpSize) {
        const float value = x[blockIdx.x * stride + column];
        sum += value * value;
    }
    for (int distance = warpSize / 2; distance > 0; distance /= 2) {
        sum += __shfl_down_sync(~0U, sum, distance);
    }
    if (threadIdx.x == 0) {
        sums[blockIdx.x] = sum;
    }
}
#endif

/// Queues sums[row] = the sum of the squares of x[row].
void sum_squares(const weft::TensorView& x, const weft::TensorView& sums, weft::Stream& stream) {
    const auto* in = static_cast<const float*>(x.data());
    auto* out = static_cast<float*>(sums.data());
#ifdef __CUDACC__
    if (stream.device().kind() == weft::DeviceKind::cuda) {
        const cudaLaunchConfig_t launch{
            dim3(static_cast<unsigned>(x.size(0))), dim3(32), 0, weft::cuda_handle(stream), nullptr, 0};
        if (cudaSetDevice(stream.device().location().index) != cudaSuccess ||
            cudaLaunchKernelEx(&launch, sum_squares_kernel, in, x.stride(0), out) != cudaSuccess) {
            throw weft::DeviceError(cudaGetErrorString(cudaGetLastError()));
        }
        return;
    }
#endif
    stream.enqueue([=] {
        for (std::int64_t row = 0; row < x.size(0); ++row) {
            out[row] = 0;
            for (std::int64_t column = 0; column < width; ++column) {
                const float value = in[row * x.stride(0) + column];
                out[row] += value * value;
            }
        }
    });
}

}  // namespace

int main() {
    const weft::Context context({.share_gpus = true});  // So that it also runs on one GPU.
    const weft::Group& world = context.world();
    weft::Stream stream = context.device().make_stream();

    const weft::Tensor x({rows_per_rank, width}, weft::DType::f32, stream);
    const weft::Tensor sums({rows_per_rank * world.size()}, weft::DType::f32, stream);
    // CUDA loads a kernel at its first launch, which can block behind one that waits for other ranks.
    weft::fill(x, 0, stream);
    sum_squares(x, sums.rows({0, rows_per_rank}), stream);

    weft::fill(x, world.rank() + 1, stream);
    weft::all_gather_and_compute(world, {x},
                                 [&](const weft::PipelineStep& step) {
                                     sum_squares(step.views[0], sums.rows(step.rows), step.stream);
                                 },
                                 stream, {.overlap = weft::Overlap::ring});

    std::int64_t row = 0;
    std::int64_t right = 0;
    for (const float sum : weft::to_vector<float>(sums, stream)) {
        const std::int64_t value = row++ / rows_per_rank + 1;
        right += sum == static_cast<float>(width * value * value) ? 1 : 0;
    }
    std::printf("rank %d: %ld of %ld rows are right\n", world.rank(), right, row);
    return right == row ? 0 : 1;
}

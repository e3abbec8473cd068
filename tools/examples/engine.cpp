// An engine that brings its own communicators, stream and memory. It trains one MLP, with pairs of ranks for
// tensor parallelism and its own MPI calls across the pairs for data parallelism.
//
//     mpirun -np 4 build/bin/weft-engine

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <vector>

#include <weft/allocator.hpp>
#include <weft/copy.hpp>
#include <weft/error.hpp>
#include <weft/fill.hpp>
#include <weft/mlp.hpp>
#include <weft/mpi_interop.hpp>

#ifdef ENGINE_WITH_CUDA
#include <weft/cuda_interop.hpp>
#endif

namespace {

constexpr std::int64_t tokens = 16;  // Of one rank, as is `hidden`.
constexpr std::int64_t width = 64;
constexpr std::int64_t hidden = 128;
constexpr int steps = 10;

/// What the engine has before Weft comes in.
struct Engine {
    weft::Location location{};
    std::shared_ptr<void> stream{};  ///< A cudaStream_t. The CPU has no such thing to lend.
    weft::Allocator allocator{
        .allocate =
            [](std::int64_t bytes, weft::Stream&) {
                return std::aligned_alloc(256, static_cast<std::size_t>((bytes + 255) / 256 * 256));
            },
        .deallocate = [](void* data, std::int64_t,
                         weft::Stream& order) { order.enqueue([data] { std::free(data); }); }};
};

#ifdef ENGINE_WITH_CUDA
void check(cudaError_t status) {
    if (status != cudaSuccess) {
        throw weft::DeviceError(cudaGetErrorString(status));
    }
}

Engine start_on_gpu(int gpu) {
    cudaStream_t stream = nullptr;
    cudaMemPool_t pool = nullptr;
    int hidden_waits = 0;  // An allocator must not make one stream wait for another.
    check(cudaSetDevice(gpu));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaDeviceGetDefaultMemPool(&pool, gpu));
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowInternalDependencies, &hidden_waits));
    const auto allocate = [](std::int64_t bytes, weft::Stream& order) {
        void* data = nullptr;
        check(cudaMallocAsync(&data, static_cast<std::size_t>(bytes), weft::cuda_handle(order)));
        return data;
    };
    const auto deallocate = [](void* data, std::int64_t, weft::Stream& order) {
        check(cudaFreeAsync(data, weft::cuda_handle(order)));
    };
    return {{weft::DeviceKind::cuda, gpu}, {stream, cudaStreamDestroy}, {allocate, deallocate}};
}
#endif

/// One step of gradient descent, on the mean of the replicas' gradients. Through the host, for brevity.
void descend(const weft::TensorView& weight, const weft::TensorView& gradient, MPI_Comm replicas,
             weft::Stream& stream) {
    std::vector<float> values = weft::to_vector<float>(weight, stream);
    std::vector<float> sums = weft::to_vector<float>(gradient, stream);
    int count = 0;
    MPI_Comm_size(replicas, &count);
    MPI_Allreduce(MPI_IN_PLACE, sums.data(), static_cast<int>(sums.size()), MPI_FLOAT, MPI_SUM, replicas);
    for (std::size_t i = 0; i < values.size(); ++i) {
        values[i] -= 0.005F * sums[i] / static_cast<float>(count);
    }
    weft::copy_from_host(weft::host_view(values.data(), weight.shape()), weight, stream);
}

/// Drives y to zero. Returns whether the loss fell by half.
bool train(const Engine& engine, MPI_Comm pair, MPI_Comm replicas, int rank) {
    const weft::Context context = weft::make_context(
        pair, {.device = engine.location.kind, .gpu = engine.location.index, .share_gpus = true});
    weft::set_allocator(context.device(), engine.allocator);
    weft::Stream stream = context.device().make_stream();
#ifdef ENGINE_WITH_CUDA
    if (engine.stream) {
        stream = weft::borrow_stream(context.device(), static_cast<cudaStream_t>(engine.stream.get()));
    }
#endif

    // The engine's own tensors, of which Weft gets views.
    constexpr std::int64_t bytes = (4 * hidden + 2 * tokens) * width * sizeof(float);
    void* const memory = engine.allocator.allocate(bytes, stream);
    auto* next = static_cast<float*>(memory);
    const auto take = [&](const weft::Shape& shape) {
        const weft::TensorView view(next, weft::DType::f32, shape, engine.location);
        next += shape.element_count();
        return view;
    };
    const weft::MlpTensors mlp{
        .up = {.weight = take({hidden, width}), .weight_gradient = take({hidden, width})},
        .down = {.weight = take({width, hidden}), .weight_gradient = take({width, hidden})}};
    const weft::TensorView x = take({tokens, width});
    const weft::TensorView y = take({tokens, width});
    const auto shard = static_cast<std::uint64_t>(context.world().rank());
    weft::fill_normal(mlp.up.weight, 0, 0.1F, stream, {.seed = shard});
    weft::fill_normal(mlp.down.weight, 0, 0.1F, stream, {.seed = 2 + shard});
    weft::fill_normal(x, 0, 1, stream, {.seed = static_cast<std::uint64_t>(4 + rank)});

    std::vector<float> losses;
    for (int step = 0; step < steps; ++step) {
        weft::Saved saved = weft::mlp_forward(context.world(), x, mlp, y, stream);
        weft::mlp_backward(std::move(saved), mlp, /*dy=*/y, /*dx=*/{}, stream);  // The loss is |y|^2 / 2.
        descend(mlp.up.weight, mlp.up.weight_gradient, replicas, stream);
        descend(mlp.down.weight, mlp.down.weight_gradient, replicas, stream);
        const std::vector<float> values = weft::to_vector<float>(y, stream);
        losses.push_back(std::inner_product(values.begin(), values.end(), values.begin(), 0.0F) / 2);
    }
    engine.allocator.deallocate(memory, bytes, stream);
    std::printf("rank %d: the loss went from %.1f to %.1f\n", rank, losses.front(), losses.back());
    return losses.back() < losses.front() / 2;
}

}  // namespace

int main() {
    int level = 0;
    int rank = 0;
    int local_rank = 0;
    MPI_Comm machine = MPI_COMM_NULL;
    MPI_Comm pair = MPI_COMM_NULL;
    MPI_Comm replicas = MPI_COMM_NULL;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &machine);
    MPI_Comm_rank(machine, &local_rank);
    MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &pair);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &replicas);

    Engine engine;
#ifdef ENGINE_WITH_CUDA
    if (const int gpus = weft::Device::cuda_count(); gpus > 0) {
        engine = start_on_gpu(local_rank % gpus);
    }
#endif
    const bool has_learnt = train(engine, pair, replicas, rank);
    MPI_Finalize();
    return has_learnt ? 0 : 1;
}

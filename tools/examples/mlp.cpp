// One training step of a tensor-parallel MLP. The figures that it prints are the same on any number of ranks.
//
//     mpirun -np 4 weft-mlp [CHECKPOINT_FOLDER]

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <utility>

#include <weft/checkpoint.hpp>
#include <weft/context.hpp>
#include <weft/copy.hpp>
#include <weft/fill.hpp>
#include <weft/version.hpp>

namespace {

constexpr std::int64_t tokens = 127;

/// The first MLP of a Hugging Face checkpoint, or a small seeded one if `folder` is null.
weft::ParallelMlp make_mlp(const weft::Group& group, const char* folder, weft::Stream& stream) {
    if (folder == nullptr) {
        return {group, {.in_features = 128, .hidden_features = 352, .activation = weft::Activation::swiglu}};
    }
    const weft::Checkpoint checkpoint(folder);
    weft::ParallelMlp mlp(group, checkpoint.mlp_options(/*layer=*/0));
    weft::load_mlp(mlp, checkpoint, /*layer=*/0, stream);
    return mlp;
}

/// The L2 norm of a tensor of which each rank holds a part.
double whole_norm(const weft::Group& group, const weft::TensorView& part, weft::Stream& stream) {
    double squares = 0;
    for (const float value : weft::to_vector<float>(part, stream)) {
        squares += value * value;
    }
    const weft::Tensor sum({1}, weft::DType::f32, stream);
    weft::fill(sum, squares, stream);
    group.all_reduce(sum, sum, stream);
    return std::sqrt(weft::to_vector<float>(sum, stream)[0]);
}

}  // namespace

int main(int argc, char** argv) try {
    const weft::Context context;  // MPI, this rank's GPU (or the CPU), NCCL
    const weft::Group& world = context.world();
    weft::Stream stream = context.device().make_stream();
    weft::ParallelMlp mlp = make_mlp(world, argc > 1 ? argv[1] : nullptr, stream);

    // Every rank draws the same batch, and works on its own rows of it.
    const weft::Tensor batch({tokens, mlp.options().in_features}, mlp.options().dtype, stream);
    weft::fill_normal(batch, 0, 1, stream, {.seed = 1});
    const weft::TensorView x =
        batch.rows(weft::Partition::balanced(tokens, world.size()).range(world.rank()));
    const weft::Tensor y(x.shape(), x.dtype(), stream);
    const weft::Tensor dx(x.shape(), x.dtype(), stream);

    weft::Saved saved = mlp.forward(x, y, stream, {.total_tokens = tokens});
    mlp.backward(std::move(saved), /*dy=*/y, dx, stream);  // The loss is |y|^2 / 2.

    const double y_norm = whole_norm(world, y, stream);
    const double dx_norm = whole_norm(world, dx, stream);
    const double gradient_norm = whole_norm(world, mlp.parameter("up.weight").gradient, stream);
    if (world.rank() == 0) {
        std::printf("Weft %s, %d rank(s) on %s\n", weft::version(), world.size(),
                    context.device().name().c_str());
        std::printf("|y| = %g, |dx| = %g, |d up.weight| = %g\n", y_norm, dx_norm, gradient_norm);
    }
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}

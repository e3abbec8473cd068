#include <weft/cuda_interop.hpp>

#include "cuda/activation_blocks.cuh"
#include "cuda/cuda_support.hpp"
#include "cuda/launch.cuh"

namespace weft::detail {

namespace {

template <class Access, Activation Kind>
__global__ void activation_kernel(MatrixRef z, MatrixRef gate, MatrixRef output, PacketGrid grid) {
    for_each_item(grid.count(), [&](std::int64_t index) {
        const PacketPosition at = grid.position(index);
        const auto raw_z = Access::load(z, at);
        const auto raw_gate = is_gated(Kind) ? Access::load(gate, at) : raw_z;
        Access::store(output, at, activate_packet<Kind>(Access::widen(raw_z), Access::widen(raw_gate)));
    });
}

/// A warp takes a square block.
constexpr int block_size = 64;
using WarpSweep = Sweep<block_size, block_size, 1>;

template <class Access>
struct ProductsInMemory {
    __device__ void wait() const {}
    __device__ typename Access::Raw load(int step) const { return Access::load(product, sweep.at(step)); }
    __device__ void release() const {}

    const MatrixRef& product;
    const WarpSweep& sweep;
};

__host__ __device__ std::int64_t threads_for(PacketGrid grid) {
    return ceil_div(grid.rows, block_size) * ceil_div(grid.columns, block_size) * warp_size;
}

template <class Access, Activation Kind>
__global__ void gradient_kernel(MatrixRef product, GradientMatrices matrices, PartialBiasGradients partials,
                                PacketGrid grid) {
    for_each_item(threads_for(grid), [&](std::int64_t thread) {
        const std::int64_t per_row = ceil_div(grid.columns, block_size);
        const std::int64_t block_row = thread / warp_size / per_row;
        const WarpSweep sweep(grid, block_row * block_size, thread / warp_size % per_row * block_size,
                              threadIdx.x % warp_size);
        visit_flag(static_cast<bool>(matrices.output), [&](auto rebuilds) {
            GradientSweep<Access, Kind, ExactSigmoid, decltype(rebuilds)::value, 1, WarpSweep> gradient(
                matrices, sweep);
            gradient.run(ProductsInMemory<Access>{product, sweep});
            gradient.store_sums(partials, block_row);
        });
    });
}

struct Kernels {
    void (*forward)(MatrixRef, MatrixRef, MatrixRef, PacketGrid);
    void (*gradient)(MatrixRef, GradientMatrices, PartialBiasGradients, PacketGrid);
};

Kernels kernels_for(Activation activation, DType dtype, bool packed_halves) {
    return visit_access(dtype, packed_halves, [&](auto access) {
        using Access = decltype(access);
        return visit_activation(activation, [](auto kind) {
            return Kernels{activation_kernel<Access, decltype(kind)::value>,
                           gradient_kernel<Access, decltype(kind)::value>};
        });
    });
}

}  // namespace

void load_activation_kernels(const Device& device) {
    for (const Activation activation : {Activation::gelu_tanh, Activation::gelu, Activation::relu,
                                        Activation::sqrelu, Activation::swiglu, Activation::geglu}) {
        for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
            const Kernels kernels = kernels_for(activation, dtype, dtype != DType::f32);
            check_cuda(load_kernels(kernels.forward, kernels.gradient), "loading kernels", device);
        }
    }
}

void launch_activation(Activation activation, const TensorView& z, const TensorView& gate,
                       const TensorView& output, Stream& stream) {
    const CurrentGpu current(stream.device());
    const PacketGrid grid{output.size(0), output.size(1)};
    const Kernels kernels = kernels_for(activation, output.dtype(), are_packed_halves({z, gate, output}));
    check_cuda(launch_over(grid.count(), cuda_handle(stream), kernels.forward, MatrixRef(z), MatrixRef(gate),
                           MatrixRef(output), grid),
               "activation", stream.device());
}

void launch_activation_gradient(const TensorView& product, const ActivationGradientEpilogue& epilogue,
                                const TensorView& d, Stream& stream) {
    const CurrentGpu current(stream.device());
    const PacketGrid grid{d.size(0), d.size(1)};
    const bool packed = are_packed_halves({product, d, epilogue.pre_activation, epilogue.gate_pre_activation,
                                           epilogue.gate_gradient, epilogue.activation_output});
    const BiasGradientSums sums(epilogue, ceil_div(grid.rows, block_size), stream);
    check_cuda(launch_over(threads_for(grid), cuda_handle(stream),
                           kernels_for(epilogue.activation, d.dtype(), packed).gradient, MatrixRef(product),
                           GradientMatrices(epilogue, d), sums.partials(), grid),
               "activation gradient", stream.device());
    sums.finish(stream);
}

}  // namespace weft::detail

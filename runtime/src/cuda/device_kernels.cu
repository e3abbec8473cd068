#include <array>

#include "backend.hpp"
#include "cuda/device_kernels.hpp"
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "strided_walk.hpp"

namespace weft::detail {

namespace {

struct Elements {
    void* data;
    DType dtype;
};

__global__ void copy_kernel(const __grid_constant__ StridedWalk walk, Elements source, Elements destination) {
    for_each_item(walk.element_count, [&](std::int64_t position) {
        const StridedWalk::Offsets at = walk.offsets(position);
        visit_type(source.dtype, [&](auto from) {
            const auto value = static_cast<const decltype(from)*>(source.data)[at.source];
            visit_type(destination.dtype, [&](auto to) {
                static_cast<decltype(to)*>(destination.data)[at.destination] = convert<decltype(to)>(value);
            });
        });
    });
}

__global__ void fill_kernel(const __grid_constant__ StridedWalk walk, FillValues values,
                            Elements destination) {
    for_each_item(walk.element_count, [&](std::int64_t position) {
        const StridedWalk::Offsets at = walk.offsets(position);
        const double value = values.at(at.source);
        visit_type(destination.dtype, [&](auto to) {
            static_cast<decltype(to)*>(destination.data)[at.destination] = convert<decltype(to)>(value);
        });
    });
}

struct SumTerms {
    std::array<MatrixRef, StreamBackend::max_sum_terms> terms;
    int count;
};

__global__ void sum_kernel(const __grid_constant__ SumTerms inputs, MatrixRef total, PacketGrid grid) {
    for_each_item(grid.count(), [&](std::int64_t index) {
        const PacketPosition at = grid.position(index);
        Packet sum = load_packet(inputs.terms[0], at);
#pragma unroll 1
        for (int term = 1; term < inputs.count; ++term) {
            add_to(sum, load_packet(inputs.terms[term], at));
        }
        store_packet(total, at, sum);
    });
}

}  // namespace

cudaError_t load_runtime_kernels() {
    return load_kernels(copy_kernel, fill_kernel, sum_kernel);
}

cudaError_t launch_copy(const TensorView& source, const TensorView& destination, cudaStream_t stream) {
    const StridedWalk walk(source.shape(), source.strides(), destination.strides());
    const StridedWalk::Axis columns = walk.axes[0];
    const StridedWalk::Axis rows = walk.axes[1];
    if (walk.axis_count <= 2 && walk.has_dense_rows()) {
        const auto bytes = [&](std::int64_t count) {
            return static_cast<std::size_t>(count * size_of(source.dtype()));
        };
        const bool same_type = source.dtype() == destination.dtype();
        if (same_type && walk.axis_count == 1) {
            return cudaMemcpyAsync(destination.data(), source.data(), bytes(columns.size),
                                   cudaMemcpyDeviceToDevice, stream);
        }
        if (same_type && rows.source_stride >= columns.size &&
            bytes(std::max(rows.source_stride, rows.destination_stride)) <= INT32_MAX) {
            return cudaMemcpy2DAsync(destination.data(), bytes(rows.destination_stride), source.data(),
                                     bytes(rows.source_stride), bytes(columns.size),
                                     static_cast<std::size_t>(rows.size), cudaMemcpyDeviceToDevice, stream);
        }
        if (!same_type && is_compute_type(source.dtype()) && is_compute_type(destination.dtype())) {
            // A cast is a sum of one term.
            const auto matrix = [&](const TensorView& view, std::int64_t row_stride) {
                return TensorView(view.data(), view.dtype(), {rows.size, columns.size}, {row_stride, 1},
                                  view.location());
            };
            const TensorView term = matrix(source, rows.source_stride);
            return launch_sum({&term, 1}, matrix(destination, rows.destination_stride), stream);
        }
    }
    return launch_over(walk.element_count, stream, copy_kernel, walk, Elements{source.data(), source.dtype()},
                       Elements{destination.data(), destination.dtype()});
}

cudaError_t launch_fill(const TensorView& destination, const Strides& index_strides, const FillValues& values,
                        cudaStream_t stream) {
    const bool zeros =
        values.kind == FillValues::Kind::constant && bits_as<std::uint64_t>(values.offset) == 0;
    if (zeros && destination.is_contiguous()) {
        return cudaMemsetAsync(destination.data(), 0, static_cast<std::size_t>(destination.bytes()), stream);
    }
    const StridedWalk walk(destination.shape(), index_strides, destination.strides());
    return launch_over(walk.element_count, stream, fill_kernel, walk, values,
                       Elements{destination.data(), destination.dtype()});
}

cudaError_t launch_sum(std::span<const TensorView> terms, const TensorView& total, cudaStream_t stream) {
    SumTerms inputs{};
    for (const TensorView& term : terms) {
        inputs.terms[inputs.count++] = MatrixRef(term);
    }
    const PacketGrid grid{total.size(0), total.size(1)};
    return launch_over(grid.count(), stream, sum_kernel, inputs, MatrixRef(total), grid);
}

}  // namespace weft::detail

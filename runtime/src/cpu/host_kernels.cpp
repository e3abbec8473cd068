#include "cpu/host_kernels.hpp"

#include <cstring>
#include <vector>

#include "check.hpp"
#include "matrix_ref.hpp"
#include "strided_walk.hpp"

namespace weft::detail {

void host_copy(const TensorView& source, const TensorView& destination) {
    if (source.element_count() == 0 || same_view(source, destination)) {
        return;
    }
    const StridedWalk walk(source.shape(), source.strides(), destination.strides());
    if (source.dtype() == destination.dtype() && walk.axis_count == 1 && walk.has_dense_rows()) {
        std::memcpy(destination.data(), source.data(), static_cast<std::size_t>(source.bytes()));
        return;
    }
    visit_type(source.dtype(), [&]<class From>(From) {
        visit_type(destination.dtype(), [&]<class To>(To) {
            const auto* from = static_cast<const From*>(source.data());
            auto* to = static_cast<To*>(destination.data());
            walk.for_each(
                [&](std::int64_t read, std::int64_t write) { to[write] = convert<To>(from[read]); });
        });
    });
}

void host_fill(const TensorView& destination, const Strides& index_strides, const FillValues& values) {
    const StridedWalk walk(destination.shape(), index_strides, destination.strides());
    visit_type(destination.dtype(), [&]<class T>(T) {
        auto* to = static_cast<T*>(destination.data());
        walk.for_each(
            [&](std::int64_t index, std::int64_t write) { to[write] = convert<T>(values.at(index)); });
    });
}

void host_sum(std::span<const TensorView> terms, const TensorView& total) {
    const std::vector<MatrixRef> inputs(terms.begin(), terms.end());
    const MatrixRef output(total);
    const std::int64_t columns = total.size(1);
    for (std::int64_t row = 0; row < total.size(0); ++row) {
        for (std::int64_t column = 0; column < columns; ++column) {
            float sum = inputs.front().get(row, column);
            for (std::size_t term = 1; term < inputs.size(); ++term) {
                sum += inputs[term].get(row, column);
            }
            output.set(row, column, sum);
        }
    }
}

}  // namespace weft::detail

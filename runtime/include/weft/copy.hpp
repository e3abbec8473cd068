#pragma once

#include <vector>

#include <weft/stream.hpp>
#include <weft/tensor.hpp>

namespace weft {

/// Copies between tensors of one shape on the stream's device, with any strides, converting the type (to the
/// nearest value between floating-point types). They must not overlap, unless they are the same view.
void copy(const TensorView& source, const TensorView& destination, Stream& stream);

/// As copy(), from host memory. Waits for the stream, so `source` may be dropped on return.
void copy_from_host(const TensorView& source, const TensorView& destination, Stream& stream);

/// As copy(), to host memory. Waits for the stream, so `destination` may be read on return.
void copy_to_host(const TensorView& source, const TensorView& destination, Stream& stream);

/// A contiguous view of host values.
template <class T>
TensorView host_view(const T* values, const Shape& shape) {
    return {values, dtype_of<T>(), shape, Location{}};
}

/// The elements in row-major order, converted to T. Waits for the stream.
template <class T>
std::vector<T> to_vector(const TensorView& source, Stream& stream) {
    std::vector<T> values(static_cast<std::size_t>(source.element_count()));
    copy_to_host(source, host_view(values.data(), source.shape()), stream);
    return values;
}

}  // namespace weft

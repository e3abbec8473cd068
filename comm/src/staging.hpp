#pragma once

#include <weft/copy.hpp>
#include <weft/tensor.hpp>

namespace weft::detail {

/// A caller's tensor in the form that transports need: contiguous, and of a given type. That is the tensor
/// itself where possible, and otherwise a stand-in that lives in the order of `stream`. An absent view stays
/// absent.
class Staged {
public:
    Staged(const TensorView& original, DType dtype, Stream& stream) : original_(original), stream_(stream) {
        if (original && (!original.is_contiguous() || original.dtype() != dtype)) {
            stand_in_ = Tensor(original.shape(), dtype, stream);
        }
    }
    Staged(const TensorView& original, Stream& stream) : Staged(original, original.dtype(), stream) {}

    const TensorView& view() const { return stand_in_ ? stand_in_ : original_; }

    /// view(), holding the original's values.
    const TensorView& load() const {
        if (stand_in_) {
            copy(original_, stand_in_, stream_);
        }
        return view();
    }

    /// Gives the original the values of view().
    void store() const {
        if (stand_in_) {
            copy(stand_in_, original_, stream_);
        }
    }

private:
    const TensorView& original_;
    Stream& stream_;
    Tensor stand_in_;
};

}  // namespace weft::detail

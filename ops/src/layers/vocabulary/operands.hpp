#pragma once

// What the calls of the vocabulary layers share.

#include <initializer_list>
#include <string_view>

#include <weft/group.hpp>

#include "check.hpp"
#include "kernels/vocabulary/ids.hpp"
#include "kernels/vocabulary/kernels.hpp"
#include "pipeline/comparison.hpp"

namespace weft::detail {

/// Validates the partition, and returns this rank's ids.
Range own_ids(const Check& check, const Group& group, const Partition& vocabulary);

/// What all calls have to compare. `ids` are inputs, or absent.
void describe_ids(Comparison& comparison, const Partition& vocabulary, std::string_view name,
                  const TensorView& ids);

/// A view with a value for each token, as a vector.
TensorView token_vector(const Check& check, std::string_view name, const TensorView& view);

/// Validates ids or targets, and returns them as a vector.
TensorView id_vector(const Check& check, std::string_view name, const TensorView& ids);

/// Validates logits for `tokens`, which is their shape without the axis of this rank's `own` ids.
void check_logits(const Check& check, const TensorView& logits, const Shape& tokens, Range own);

void check_smoothing(const Check& check, float label_smoothing);

/// Validates an f32 output of this shape, and returns it as a column.
TensorView result_column(const Check& check, std::string_view name, const TensorView& results,
                         const Shape& shape);

/// Validates an input of this type, and returns it broadcast to the tokens.
TensorView for_each_token(const Check& check, std::string_view name, const TensorView& values, DType dtype,
                          const Shape& tokens);

/// A value for each token as a column. One that repeats along only some axes, as a weight for each sequence
/// does, has no single stride, and is copied to `room`.
TensorView as_column(const TensorView& values, Tensor& room, Stream& stream);

struct NamedView {
    std::string_view name;
    const TensorView& view;
};

/// Checks that no output overlaps an input or another output. Absent views pass.
void check_apart(const Check& check, std::initializer_list<NamedView> inputs,
                 std::initializer_list<NamedView> outputs);

/// f32 room for `count` values of T.
template <class T>
Tensor room_for(std::int64_t count, Stream& stream) {
    return {{count, std::int64_t{sizeof(T) / sizeof(float)}}, DType::f32, stream};
}

/// `ids` is a vector. The first call on a device prepares its kernels, so make it before any wait is queued.
TokenIds token_ids(const Group& group, const Partition& vocabulary, const TensorView& ids,
                   const Stream& stream);

/// The same for the targets of a loss.
TokenIds target_ids(const Group& group, const Partition& vocabulary, const TensorView& targets,
                    std::int64_t ignore_index, const Stream& stream);

/// Collective. Writes the rows' softmaxes, and the column of their `losses`, from a matrix of logits.
/// `summaries` is a view of the rows' own.
void compute_losses(const Group& group, const LossRows& rows, const TensorView& logits,
                    const TensorView& summaries, const TensorView& losses, Stream& stream);

/// The same with bits that do not depend on the split of the vocabulary. It uses the SamplingKernels.
void compute_invariant_losses(const Group& group, const LossRows& rows, const TensorView& logits,
                              const TensorView& losses, Stream& stream);

/// Where the kernels of the stream's device report a bad id. The first call prepares them.
IdFault& id_fault_of(const Stream& stream);

const VocabularyKernels& vocabulary_kernels(const Stream& stream);

/// `shape` and one more axis.
inline Shape with_last_axis(Shape shape, std::int64_t size) {
    shape.push_back(size);
    return shape;
}

Shape without_last_axis(const Shape& shape);

}  // namespace weft::detail

#include "layers/vocabulary/operands.hpp"

#include <weft/copy.hpp>

#include "kernels/vocabulary/arithmetic.hpp"
#include "pipeline/operands.hpp"

namespace weft::detail {

Range own_ids(const Check& check, const Group& group, const Partition& vocabulary) {
    check.that(vocabulary.parts() == group.size(), "the vocabulary has {} parts, but the group has {} ranks",
               vocabulary.parts(), group.size());
    check.that(vocabulary.total() > 0 && vocabulary.total() <= largest_id,
               "the vocabulary has {} ids, but must have 1 to {}", vocabulary.total(), largest_id);
    return vocabulary.range(group.rank());
}

void describe_ids(Comparison& comparison, const Partition& vocabulary, std::string_view name,
                  const TensorView& ids) {
    comparison.option("vocabulary", sizes_of(vocabulary));
    comparison.same_values(name, ids,
                           "every rank must pass those of all tokens, also under sequence_parallel");
}

TensorView token_vector(const Check& check, std::string_view name, const TensorView& view) {
    check.that(view.element_count() <= largest_id, "{} is {}, but there can be at most {} tokens", name, view,
               largest_id);
    try {
        return view.reshaped({view.element_count()});
    } catch (const InvalidArgument&) {
        check.fail("{} is {} with strides {}, so its axes do not fold into one", name, view, view.strides());
    }
}

TensorView id_vector(const Check& check, std::string_view name, const TensorView& ids) {
    check.input(name, ids);
    check_id_type(check, name, ids);
    check.that(ids.axes() >= 1 && ids.axes() < Shape::max_axes, "{} is {}, but must have 1 to {} axes", name,
               ids, Shape::max_axes - 1);
    return token_vector(check, name, ids);
}

void check_logits(const Check& check, const TensorView& logits, const Shape& tokens, Range own) {
    Operands(check, "logits", logits).input("logits", logits, with_last_axis(tokens, own.size()));
}

void check_smoothing(const Check& check, float label_smoothing) {
    check.that(label_smoothing >= 0 && label_smoothing <= 1, "label_smoothing is {}, but must be from 0 to 1",
               label_smoothing);
}

TensorView result_column(const Check& check, std::string_view name, const TensorView& results,
                         const Shape& shape) {
    check.output(name, results);
    check.shape(name, results, shape);
    check.dtype(name, results, DType::f32);
    return token_vector(check, name, results).reshaped({shape.element_count(), 1});
}

TensorView for_each_token(const Check& check, std::string_view name, const TensorView& values, DType dtype,
                          const Shape& tokens) {
    check.input(name, values);
    check.dtype(name, values, dtype);
    try {
        return values.broadcast_to(tokens);
    } catch (const InvalidArgument&) {
        check.fail("{} is {}, which does not broadcast to the tokens, {}", name, values, tokens);
    }
}

TensorView as_column(const TensorView& values, Tensor& room, Stream& stream) {
    const Shape column{values.element_count(), 1};
    try {
        return values.reshaped(column);
    } catch (const InvalidArgument&) {
        room = Tensor(values.shape(), values.dtype(), stream);
        copy(values, room, stream);
        return room.reshaped(column);
    }
}

void check_apart(const Check& check, std::initializer_list<NamedView> inputs,
                 std::initializer_list<NamedView> outputs) {
    for (const NamedView& output : outputs) {
        for (const NamedView& input : inputs) {
            check.apart(input.name, input.view, output.name, output.view);
        }
        for (const NamedView* earlier = outputs.begin(); earlier != &output; ++earlier) {
            check.apart(earlier->name, earlier->view, output.name, output.view);
        }
    }
}

Shape without_last_axis(const Shape& shape) {
    Shape leading;
    for (int axis = 0; axis + 1 < shape.axes(); ++axis) {
        leading.push_back(shape[axis]);
    }
    return leading;
}

TokenIds token_ids(const Group& group, const Partition& vocabulary, const TensorView& ids,
                   const Stream& stream) {
    return {IdsRef(ids), vocabulary.range(group.rank()), vocabulary.total(), &id_fault_of(stream)};
}

TokenIds target_ids(const Group& group, const Partition& vocabulary, const TensorView& targets,
                    std::int64_t ignore_index, const Stream& stream) {
    TokenIds ids = token_ids(group, vocabulary, targets, stream);
    ids.are_targets = true;
    ids.ignore_index = ignore_index;
    return ids;
}

void compute_losses(const Group& group, const LossRows& rows, const TensorView& logits,
                    const TensorView& summaries, const TensorView& losses, Stream& stream) {
    const VocabularyKernels& kernels = vocabulary_kernels(stream);
    const std::int64_t count = rows.tokens;
    if (count > 0) {
        kernels.summarize(rows, logits, stream);
    }
    // Even without tokens, since another rank may wrongly have some.
    group.all_gather(summaries.rows({group.rank() * count, (group.rank() + 1) * count}), summaries, stream);
    if (count > 0) {
        kernels.finish_losses(rows, losses, stream);
    }
}

const VocabularyKernels& vocabulary_kernels(const Stream& stream) {
    return VocabularyKernels::of(stream.device());
}

}  // namespace weft::detail

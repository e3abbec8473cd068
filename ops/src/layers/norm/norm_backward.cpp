#include <array>
#include <vector>

#include <weft/fill.hpp>
#include <weft/trace_scope.hpp>

#include "kernels/norm/kernels.hpp"
#include "layers/common/descriptions.hpp"
#include "layers/norm/calls.hpp"
#include "sum.hpp"

namespace weft {
namespace detail {
namespace {

/// The gradients of a norm's parameters. Ranks that hold different tokens gather their fp32 terms and add
/// them in rank order, so all get the same bits, and what a gradient held before is counted once.
class NormGradients {
public:
    NormGradients(const Tokens& tokens, const NormTensors& tensors, Stream& stream)
        : group_(tokens.group()),
          gradients_{tensors.weight_gradient, tensors.bias_gradient},
          count_(gradients_[1] ? 2 : (gradients_[0] ? 1 : 0)),
          is_shared_(tokens.spread() == Spread::scattered && group_.size() > 1 && count_ > 0),
          terms_({(is_shared_ ? group_.size() : 1) * count_, tensors.weight.size(0)}, DType::f32, stream) {}

    /// As NormKernels::backward takes it.
    TensorView own_term() const {
        const std::int64_t first = is_shared_ ? group_.rank() * count_ : 0;
        return terms_.rows({first, first + count_});
    }

    void finish(bool accumulate, Stream& stream) const {
        if (is_shared_) {
            group_.all_gather(own_term(), terms_, stream);
        }
        for (std::int64_t index = 0; index < count_; ++index) {
            if (const TensorView total = gradients_[index].reshaped({1, terms_.size(1)})) {
                std::vector<TensorView> terms;
                for (std::int64_t row = index; row < terms_.size(0); row += count_) {
                    terms.push_back(terms_.rows({row, row + 1}));
                }
                terms.push_back(accumulate ? total : TensorView());
                sum_in_order(terms, total, stream);
            }
        }
    }

private:
    Group group_;
    std::array<TensorView, 2> gradients_;
    std::int64_t count_;
    bool is_shared_;
    Tensor terms_;
};

}  // namespace
}  // namespace detail

void norm_backward(Saved&& saved, const NormTensors& tensors, const TensorView& d_normed,
                   const TensorView& d_sum, Stream& stream, const BackwardOptions& options) {
    norm_backward(std::move(saved), tensors, d_normed, d_sum, TensorView(), stream, options);
}

void norm_backward(Saved&& saved, const NormTensors& tensors, const TensorView& d_normed,
                   const TensorView& d_sum, const TensorView& d_x, Stream& stream,
                   const BackwardOptions& options) {
    using namespace detail;
    const TraceScope scope(norm_kind.backward, stream);
    BackwardCall call(norm_kind, saved, stream, options);
    const std::int64_t features = call.x.size(-1);
    const bool is_scattered = call.tokens.spread() == Spread::scattered;
    // Whether ranks hold the same rows matters only to the parameters' gradients.
    const bool has_gradients = tensors.weight_gradient || tensors.bias_gradient;
    const auto describe = [&](Comparison& comparison) {
        describe_backward(comparison, call, options, "d_sum", d_sum);
        describe_norm(comparison, Pass::backward, tensors);
        if (has_gradients && !is_scattered) {
            constexpr std::string_view advice =
                "without sequence_parallel, every rank must hold the same rows; if they hold different ones, "
                "such as their own heads, give forward sharded_rows";
            comparison.same_values("x", call.x, advice);
            comparison.same_values("d_normed", d_normed, advice);
        } else if (has_gradients && kept_in<SavedNorm>(call.state).expects_distinct_rows) {
            comparison.distinct_tokens(call.x);
        }
    };
    const auto validate = [&] {
        call.check_input_gradient(d_sum, options, "d_sum");  // In the type of the sum.
        call.operands.set_working_type(kept_in<SavedNorm>(call.state).dtype);
        check_weight(call.operands, tensors, features);
        call.operands.gradient("the norm's weight_gradient", tensors.weight_gradient, {features});
        call.operands.gradient("the norm's bias_gradient", tensors.bias_gradient, {features});
        call.operands.input("d_normed", d_normed, call.x.shape(), same_view(d_normed, d_x) ? d_x : d_sum);
        if (d_x) {
            call.operands.output("d_x", d_x, call.x.shape());
        }
    };
    if (is_scattered) {
        validate_call(norm_kind.backward, call.tokens.group(), stream, describe, validate);
    } else {
        validate();
        compare_later(norm_kind.backward, call.tokens.group(), stream, describe);
    }

    const NormGradients gradients(call.tokens, tensors, stream);
    const TensorView x = call.x.as_matrix();
    const NormKernels& kernels = NormKernels::of(stream.device());
    const Saved consumed = consume(saved, stream);
    if (x.element_count() == 0) {
        fill(gradients.own_term(), 0, stream);
    } else if (d_sum || d_x || has_gradients) {
        kernels.backward({.x = MatrixRef(x),
                          .d_normed = MatrixRef(d_normed.as_matrix()),
                          .residual_gradient = MatrixRef(options.residual_gradient.as_matrix()),
                          .d_sum = MatrixRef(d_sum.as_matrix()),
                          .d_x = MatrixRef(d_x.as_matrix()),
                          .norm = row_norm(tensors, {}).ref(),
                          .rows = x.size(0),
                          .columns = features},
                         gradients.own_term(), stream);
    }
    gradients.finish(options.accumulate, stream);
}

}  // namespace weft

#pragma once

#include <memory>

#include <weft/stream.hpp>
#include <weft/tensor.hpp>

#include "kernels/support/per_device.hpp"

namespace weft::detail {

struct IdFault;
struct LossRows;
struct TokenIds;

/// What the vocabulary layers need of a back end. Every sum is taken in an order that the data alone decides.
///
/// There is at least one token. Tables, activations and logits are matrices of any compute type and strides,
/// and logits may have no columns. All else is contiguous.
class VocabularyKernels : public PerDevice<VocabularyKernels> {
public:
    static std::shared_ptr<VocabularyKernels> for_cpu();
    static std::shared_ptr<VocabularyKernels> for_cuda(const Device& device);

    /// Called once per device, before the rest. Also loads the kernels that run inside a pipeline.
    virtual std::shared_ptr<IdFault> prepare(const Device& device) const = 0;

    /// Row r of y = the row of `table` for token first_token + r; 0 if another rank has it, NaN if none does.
    virtual void look_up(const TokenIds& ids, std::int64_t first_token, const TensorView& table,
                         const TensorView& y, Stream& stream) const = 0;
    /// Adds to each row of `gradient`, which has elements, the sum of its tokens' rows of dy.
    virtual void add_by_id(const TokenIds& ids, const TensorView& dy, const TensorView& gradient,
                           Stream& stream) const = 0;

    /// TokenIds::report_if_bad for each token.
    virtual void report_bad_ids(const TokenIds& ids, std::int64_t tokens, Stream& stream) const = 0;

    /// Writes this rank's LogitSummary of each token.
    virtual void summarize(const LossRows& rows, const TensorView& logits, Stream& stream) const = 0;
    /// LossRows::finish for each token.
    virtual void finish_losses(const LossRows& rows, const TensorView& losses, Stream& stream) const = 0;
    /// `d_losses`, like `losses` above, is f32 [tokens, 1] with any stride. `d_logits` has elements.
    virtual void logit_gradients(const LossRows& rows, const TensorView& logits, const TensorView& d_losses,
                                 const TensorView& d_logits, Stream& stream) const = 0;
    /// The three above, with the same bits, for a rank that has whole rows. The rows of `logits` and
    /// `d_logits` are aligned, and padded to whole packets of 8. The padding may be overwritten.
    virtual void losses_and_gradients(const LossRows& rows, const TensorView& logits,
                                      const TensorView& d_losses, const TensorView& losses,
                                      const TensorView& d_logits, Stream& stream) const {
        summarize(rows, logits, stream);
        finish_losses(rows, losses, stream);
        logit_gradients(rows, logits, d_losses, d_logits, stream);
    }

    /// keys (i64 [tokens]) = the largest ranking_key() of each row, whose first column is the id `first_id`.
    /// If `negated`, they are the keys of minus the logits.
    virtual void best_keys(const TensorView& logits, std::int64_t first_id, bool negated,
                           const TensorView& keys, Stream& stream) const = 0;
    /// `ids` is a vector with any stride.
    virtual void ids_of_keys(const TensorView& keys, const TensorView& ids, Stream& stream) const = 0;
};

}  // namespace weft::detail

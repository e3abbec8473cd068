#pragma once

#include "kernels/support/launch_checked.cuh"
#include "kernels/support/packed_rows.hpp"
#include "kernels/support/packet_access.cuh"
#include "kernels/vocabulary/arithmetic.hpp"
#include "kernels/vocabulary/kernels.hpp"

namespace weft::detail {

class CudaVocabularyKernels final : public VocabularyKernels {
public:
    // embedding_kernels.cu
    std::shared_ptr<IdFault> prepare(const Device& device) const override;
    void look_up(const TokenIds& ids, std::int64_t first_token, const TensorView& table, const TensorView& y,
                 Stream& stream) const override;
    void add_by_id(const TokenIds& ids, const TensorView& dy, const TensorView& gradient,
                   Stream& stream) const override;
    void report_bad_ids(const TokenIds& ids, std::int64_t tokens, Stream& stream) const override;

    // logit_kernels.cu
    void summarize(const LossRows& rows, const TensorView& logits, Stream& stream) const override;
    void finish_losses(const LossRows& rows, const TensorView& losses, Stream& stream) const override;
    void logit_gradients(const LossRows& rows, const TensorView& logits, const TensorView& d_losses,
                         const TensorView& d_logits, Stream& stream) const override;
    void best_keys(const TensorView& logits, std::int64_t first_id, bool negated, const TensorView& keys,
                   Stream& stream) const override;
    void ids_of_keys(const TensorView& keys, const TensorView& ids, Stream& stream) const override;

    // whole_row_kernels.cu
    void losses_and_gradients(const LossRows& rows, const TensorView& logits, const TensorView& d_losses,
                              const TensorView& losses, const TensorView& d_logits,
                              Stream& stream) const override;
};

}  // namespace weft::detail

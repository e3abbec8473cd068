#pragma once

#include "kernels/grouped/kernels.hpp"
#include "kernels/routing/kernels.hpp"
#include "layers/experts/moe_checks.hpp"
#include "pipeline/token_needs.hpp"

namespace weft::detail {

/// Where all ranks' tokens go in one call. Each token has top_k slots. Those of this rank's experts are
/// sorted by expert and then by token, and their places in that order are the rows of the grouped GEMMs.
class Routes {
public:
    /// Only allocates, and loads the kernels.
    Routes(const Tokens& tokens, const RoutingRule& rule, const MoeSizes& sizes, const Routing& given,
           Stream& stream);

    /// Routes the matrix x of this rank's own tokens, and starts to tell the other ranks. It may tune a GEMM
    /// first, so it comes before all other communication.
    Pending choose(const TensorView& x, const MoeTensors& tensors, const Routing& given,
                   const GemmPolicy& policy, Stream& stream);
    /// Once that has arrived.
    void sort(Stream& stream) const;
    /// Fills the outputs. The auxiliary loss is collective.
    void report(const Routing& wanted, Stream& stream);

    /// Nothing if every rank needs or has every token.
    std::optional<TokenNeeds> token_needs(ExpertSplit split) const;

    /// The rows of each of this rank's experts that a range of tokens has. Valid until the next call.
    Groups groups_of(Range tokens, Stream& stream) const;
    /// The rows that buffers need, which no routing exceeds.
    std::int64_t most_rows() const { return row_tokens_.size(0); }

    const RoutingRule& rule() const { return rule_; }
    const MoeSizes& sizes() const { return sizes_; }
    /// Whether the weights came from the router.
    bool is_learned() const { return static_cast<bool>(logits_); }
    /// The rows of all tokens that are this rank's own.
    Range own_tokens() const;
    /// What multiplies the sum over the experts of load times probability, in the auxiliary loss.
    float loss_factor() const;

    /// i32 [all tokens, top_k], or -1.
    TensorView ids() const { return table_.columns({0, rule_.top_k}); }
    /// f32 [all tokens, top_k], with one more column for a shared router.
    TensorView weights() const;
    /// That column, or absent.
    TensorView shared_weights() const;
    const TensorView& logits() const { return logits_; }            ///< f32 [own tokens, experts]
    const TensorView& slot_rows() const { return slot_rows_; }      ///< i32 [all tokens, top_k], or -1.
    const TensorView& row_tokens() const { return row_tokens_; }    ///< i32 [most_rows]
    const TensorView& row_weights() const { return row_weights_; }  ///< f32 [most_rows, 1]
    const TensorView& loads() const { return loads_; }              ///< i32 [experts]

    void set_stream(Stream& stream);

private:
    void compute_logits(const TensorView& x, const LinearTensors& router, const TensorView& logits,
                        GemmPolicy policy, Stream& stream) const;
    /// Whether ranks route different tokens, and tell each other.
    bool is_gathered() const;
    /// Whether one launch in choose() does the sort too.
    bool sorts_with_choice() const;
    SlotSort slot_sort() const;

    Tokens tokens_;
    RoutingRule rule_;
    MoeSizes sizes_;
    std::int64_t rows_per_token_;
    Tensor table_;  // The ids, then the bits of the weights, so that one collective gathers both.
    Tensor logits_;
    Tensor probabilities_;  // Until report(), for the auxiliary loss.
    Tensor slot_rows_;
    Tensor row_tokens_;
    Tensor row_weights_;
    Tensor loads_;
    Tensor offsets_;
    Tensor bounds_;  // For groups_of().
};

/// The elements of a contiguous tensor.
template <class T>
T* elements_of(const TensorView& view) {
    return static_cast<T*>(view.data());
}

}  // namespace weft::detail

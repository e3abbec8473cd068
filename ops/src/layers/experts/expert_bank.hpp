#pragma once

// Below, h is the activation's output, z and g are its inputs, and w is a row's routing weight.

#include "gemm/grouped/grouped_multiplier.hpp"
#include "layers/experts/routes.hpp"
#include "layers/mlp/mlp_parts.hpp"

namespace weft::detail {

/// One for the routed experts, and one for the shared one. Either may be absent.
using BankTensors = std::array<Tensor, 2>;

/// What a mixture of experts keeps for backward, besides x.
struct KeptExperts {
    void set_stream(Stream& stream);

    Routes routes;
    ExpertSplit split;
    Activation activation;
    std::optional<SwigluClamp> clamp;
    BankTensors pre_activations{};  ///< Laid out as in HiddenState.
};

/// The GEMMs of this rank's routed experts, or of the shared one, whose rows are simply the tokens.
/// It borrows its arguments. x and dy are matrices of all tokens, and `tokens` is the range to work on.
class ExpertBank {
public:
    ExpertBank(const Tokens& tokens, const MoeTensors& tensors, const Routes& routes, bool is_shared,
               DType dtype, Stream& stream);

    /// Memory for z and g.
    Tensor allocate_pre_activations(Stream& stream) const;
    /// Without this, expand() drops them.
    void keep_pre_activations(const TensorView& place) { pre_ = {activation_.kind, place}; }
    /// Gives expand() and contract() the same bits on any of the device's kernels.
    void make_invariant() { is_invariant_ = true; }
    /// Whether it copies tokens to their rows before a GEMM, and does not gather them as they load. That pays
    /// where the experts have so many rows that the tensor cores, and not the weights' memory, set the pace.
    bool sorts_rows() const;
    /// Makes room for the results of contract() or input_gradient(). Before and after those are wanted, it
    /// holds the sorted rows, so a bank that sorts_rows() always needs it.
    void allocate_results(DType dtype, Stream& stream);
    /// [rows, features]
    const TensorView& results() const { return results_; }

    /// From x to h.
    void expand(const TensorView& x, Range tokens, Stream& stream) const;
    /// From h to each row's output, which is not weighted. Of several `slices` of h, it sums over one, and
    /// only the first adds the bias.
    void contract(Range tokens, Stream& stream, std::int64_t slices = 1, std::int64_t slice = 0) const;

    // Backward, in this order.

    /// Makes room for weight_gradients().
    void allocate_parts(Stream& stream);
    /// Overwrites z and g with their gradients, and h with w h.
    void hidden_gradient(const TensorView& dy, Range tokens, Stream& stream) const;
    /// Writes this rank's partial sum of the gradients of w, for all tokens.
    void weight_gradients(const TensorView& dy, const TensorView& gradients, Stream& stream) const;
    void down_gradients(const TensorView& dy, bool accumulate, Stream& stream) const;
    /// Each row's term of dx.
    void input_gradient(Range tokens, Stream& stream) const;
    /// Those of up and the gate. x may be absent if neither weight wants one.
    void expansion_gradients(const TensorView& x, bool accumulate, Stream& stream) const;

private:
    Groups groups_of(Range tokens, Stream& stream) const;
    /// The token of each row, from a matrix of all tokens.
    GroupedOperand by_row(const TensorView& matrix) const;
    /// What by_row() needs for these tokens.
    void sort_rows(const TensorView& matrix, Range tokens, Stream& stream) const;
    TensorView sorted_rows() const;
    TensorView row_weights() const { return is_shared_ ? routes_.shared_weights() : routes_.row_weights(); }

    const ExpertTensors& experts_;
    const Routes& routes_;
    GroupedMultiplier kernels_;
    bool is_shared_;
    bool is_invariant_ = false;
    ExpertActivation activation_;
    Range all_tokens_;
    TensorView down_bias_;  // Where ranks share an expert, only the first adds it.
    Tensor h_;
    PreActivations pre_;
    Tensor results_;
    Tensor parts_;
};

/// The routed experts, then the shared one if there is one.
class ExpertBanks {
public:
    ExpertBanks(const Tokens& tokens, const MoeTensors& tensors, const Routes& routes, DType dtype,
                Stream& stream);

    template <class Visit>
    void for_each(const Visit& visit) {
        visit(routed);
        if (shared) {
            visit(*shared);
        }
    }
    BankTensors allocate_pre_activations(Stream& stream) const;
    void keep_pre_activations(const BankTensors& places);

    /// The job that sums the banks' results, without weights, into a reduction's buffer. It has no tokens
    /// yet.
    CombineRows sum_into(const Reduction& reduction) const;

    ExpertBank routed;
    std::optional<ExpertBank> shared;

private:
    const Routes& routes_;
};

}  // namespace weft::detail

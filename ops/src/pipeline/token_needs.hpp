#pragma once

#include "peer/peer_memory.hpp"
#include "pipeline/tokens.hpp"

namespace weft::detail {

/// Which ranks need each of the scattered tokens: those that hold one of its experts. Over peer memory, a
/// gather then leaves the rows of other tokens unwritten, and a reduction takes them for zeros. Other
/// strategies move all rows. It must outlive the pipelines that it is given to.
class TokenNeeds {
public:
    /// `ids` is i32 [all tokens, top_k] with dense rows, and has the same values on all ranks. This loads the
    /// kernels.
    TokenNeeds(Tokens tokens, const TensorView& ids, Partition experts);

    /// Transfers wait for this, which fills the ids, and must outlive them.
    void await_ids(Pending& arrival) { arrival_ = &arrival; }

    /// Moves those of another rank's tokens that this one needs.
    RowMover mover() const;
    /// Fills with zeros those of this rank's tokens in `slot` that `source` does not need, and so does not
    /// send back.
    void clear_unsent(int source, const TensorView& slot, Stream& stream) const;

private:
    /// A RowMove on the tokens of `owner` and the experts of `holder`.
    void move(int owner, int holder, const TensorView& source, const TensorView& target,
              Stream& stream) const;

    Tokens tokens_;
    TensorView ids_;
    Partition experts_;
    Pending* arrival_ = nullptr;
};

}  // namespace weft::detail

#pragma once

// The reduction of an invariant call, in which a rank has a term for each of its slices. All of them together
// would be several times the size of y, so it works through the tokens in rounds that share one buffer. A
// round is an ordinary pipeline, on some rows of every rank.

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "pipeline/pipelines.hpp"

namespace weft::detail {

class SlicedReduction {
public:
    /// Rows whose terms the caller writes in one go. There is at least one.
    struct Piece {
        Range rows;  ///< Among all tokens.
        TensorView terms;
        std::size_t round;
        std::size_t step;  ///< Of the round's pipeline, which is the first to need it.
    };

    /// Collective, as making a pipeline is. The job is in slices and has no partial sum, and `strategy` is
    /// what choose_reduction() gave for it.
    SlicedReduction(const Strategy& strategy, const Tokens& tokens, const ReduceJob& job,
                    const OverlapRequest& request, Stream& stream,
                    std::int64_t most_bytes = most_slice_bytes);

    /// How many slices this rank has.
    std::int64_t slices() const;
    std::span<const Piece> pieces() const { return pieces_; }
    /// [the piece's rows, features] in the job's partial_type(), for one of this rank's slices, from 0.
    TensorView term(const Piece& piece, std::int64_t slice) const;

    /// Calls write(index) to fill all terms of each of the pieces in turn, and sends them off.
    void run(Stream& stream, const std::function<void(std::size_t)>& write);
    void finish(Stream& stream) const;

private:
    struct Round {
        Tokens tokens;
        Range rows_of_y;
    };

    /// `places` says where each rank's rows of the last round lie among all tokens.
    void add_pieces(std::span<const std::int64_t> places);
    void open(const Round& round, Stream& stream);

    Strategy strategy_;
    ReduceJob job_;
    OverlapRequest request_;
    Tensor buffer_;
    std::vector<Round> rounds_;
    std::vector<Piece> pieces_;
    std::unique_ptr<Pipeline> pipeline_;  // After buffer_, which it may still be sending.
};

}  // namespace weft::detail

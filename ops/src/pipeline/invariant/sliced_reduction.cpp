#include "pipeline/invariant/sliced_reduction.hpp"

#include <algorithm>

#include "kernels/support/chunks.hpp"

namespace weft::detail {

SlicedReduction::SlicedReduction(const Strategy& strategy, const Tokens& tokens, const ReduceJob& job,
                                 const OverlapRequest& request, Stream& stream, std::int64_t most_bytes)
    : strategy_(strategy), job_(job), request_(request) {
    const int ranks = tokens.group().size();
    const std::int64_t width = job.partial_width(ranks);
    const std::int64_t row_bytes = width * size_of(job.partial_type());
    // A round takes `chunk` rows of each rank's own. Of replicated ones, it takes a run and shares that out.
    const bool is_scattered = tokens.spread() == Spread::scattered;
    const Partition& owned = tokens.partition();
    const std::int64_t length = is_scattered ? owned.largest_size() : tokens.total();
    const std::int64_t chunk = rows_per_chunk(length, row_bytes * (is_scattered ? ranks : 1), most_bytes);

    for (std::int64_t first = 0; first < length || rounds_.empty(); first += chunk) {
        const auto chunk_of = [&](std::int64_t size) {
            return Range{std::min(first, size), std::min(first + chunk, size)};
        };
        const Partition run = Partition::balanced(chunk_of(length).size(), ranks);
        std::vector<std::int64_t> sizes;
        std::vector<std::int64_t> places;
        for (int rank = 0; rank < ranks; ++rank) {
            sizes.push_back(is_scattered ? chunk_of(owned.size(rank)).size() : run.size(rank));
            places.push_back(first + (is_scattered ? owned : run).range(rank).begin);
        }
        rounds_.push_back({tokens.part(Partition::from_sizes(sizes)), chunk_of(job.y.size(0))});
        if (first == 0) {  // The largest.
            buffer_ = Tensor({rounds_.front().tokens.total(), width}, job.partial_type(), stream);
        }
        add_pieces(places);
    }
    open(rounds_.front(), stream);
}

void SlicedReduction::add_pieces(std::span<const std::int64_t> places) {
    const Tokens& tokens = rounds_.back().tokens;
    const std::size_t round = rounds_.size() - 1;
    const std::size_t earlier = pieces_.size();
    // Each piece reads the weights again, so there are several only to hide the transfers.
    const bool follows_steps =
        strategy_.overlap != Overlap::off && !strategy_.is_small_all_reduce && !request_.is_hidden;
    for (int step = 0; step < tokens.group().size(); ++step) {
        const int owner = follows_steps ? tokens.neighbour(step + 1) : step;
        Range in_buffer = tokens.partition().range(owner);
        if (in_buffer.empty()) {
            continue;
        }
        Range rows{places[owner], places[owner] + in_buffer.size()};
        if (!follows_steps && pieces_.size() > earlier && pieces_.back().rows.end == rows.begin) {
            in_buffer.begin -= pieces_.back().rows.size();
            rows.begin = pieces_.back().rows.begin;
            pieces_.pop_back();
        }
        pieces_.push_back(
            {rows, buffer_.rows(in_buffer), round, static_cast<std::size_t>(follows_steps ? step : 0)});
    }
}

void SlicedReduction::open(const Round& round, Stream& stream) {
    ReduceJob job = job_;
    for (TensorView* view : {&job.y, &job.addends.residual, &job.norm.normed}) {
        *view = view->rows(round.rows_of_y);
    }
    if (rounds_.size() > 1) {
        job.norm.quantized = nullptr;  // That job takes all rows, so it waits for finish().
    }
    job.partial = buffer_.rows({0, round.tokens.total()});
    pipeline_ = nullptr;  // Frees its memory for the next.
    pipeline_ = reduce_by(strategy_, round.tokens, job, request_, stream).pipeline;
}

std::int64_t SlicedReduction::slices() const {
    const Group& group = rounds_.front().tokens.group();
    return slices_of_rank(group.size(), group.rank()).size();
}

TensorView SlicedReduction::term(const Piece& piece, std::int64_t slice) const {
    const std::int64_t features = job_.y.size(1);
    return piece.terms.columns({slice * features, (slice + 1) * features});
}

void SlicedReduction::run(Stream& stream, const std::function<void(std::size_t)>& write) {
    std::size_t next = 0;
    for (std::size_t round = 0; round < rounds_.size(); ++round) {
        if (round > 0) {
            pipeline_->finish(stream);
            open(rounds_[round], stream);
        }
        pipeline_->start(stream);
        for (std::size_t step = 0; step < pipeline_->steps().size(); ++step) {
            pipeline_->acquire(step, stream);
            while (next < pieces_.size() && pieces_[next].round == round && pieces_[next].step == step) {
                write(next++);
            }
            pipeline_->release(step, stream);
        }
    }
}

void SlicedReduction::finish(Stream& stream) const {
    pipeline_->finish(stream);
    if (rounds_.size() > 1) {
        quantize_normed(job_.norm, stream);
    }
}

}  // namespace weft::detail

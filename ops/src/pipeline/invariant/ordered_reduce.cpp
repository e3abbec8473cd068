// A reduction without overlap whose sums have a fixed order: a collective only moves the partial sums, and
// the rank that gets them adds them.

#include "peer/peer_memory.hpp"
#include "pipeline/reduce.hpp"

namespace weft::detail {
namespace {

/// Up to this size of a partial sum, a second collective would cost more than to send it to every rank.
constexpr std::int64_t most_gathered_bytes = std::int64_t{256} << 10;

class OrderedReduce final : public Reduce {
public:
    OrderedReduce(const Tokens& tokens, const ReduceJob& job, Stream& stream)
        : Reduce(tokens, job, stream),
          sums_all_(ranks() == 1 || (!is_scattered() && buffer().bytes() <= most_gathered_bytes)),
          rows_(sums_all_ ? tokens.total() : tokens.block().size()),
          inbox_(ranks() == 1 ? Tensor()
                              : Tensor({ranks() * rows_, buffer().size(1)}, job.partial_type(), stream)) {}

private:
    int ranks() const { return tokens().group().size(); }

    void send(std::size_t /*step*/, Stream& stream) override {
        const Group& group = tokens().group();
        if (ranks() == 1) {
            return;
        }
        if (tokens().total() == 0) {
            PeerMemory::count_empty_call(group);
        }
        pending_ = sums_all_ ? group.all_gather_async(buffer(), inbox_, stream)
                             : group.all_to_all_async(buffer(), inbox_, stream,
                                                      {.input = {.partition = tokens().partition()}});
    }

    void collect(Stream& stream) override {
        pending_.wait(stream);
        PerRank<TensorView> partials;
        for (int rank = 0; rank < ranks(); ++rank) {
            partials.push_back(inbox_ ? inbox_.rows({rank * rows_, (rank + 1) * rows_}) : buffer());
        }
        const TensorView& y = job().y;
        if (sums_all_ || is_scattered()) {
            sum_ranks(partials, job().addends, y, job().norm, stream);
            return;
        }
        const TensorView block = y.rows(tokens().block());
        sum_block(partials, block, stream);
        const CallScope scope = tokens().advise();
        tokens().group().all_gather(block, y, stream, {.partition = tokens().partition()});
        apply_norm(y, job().norm, stream);
    }

    bool sums_all_;      // Otherwise this rank sums its own block of the rows.
    std::int64_t rows_;  // How many it sums.
    Tensor inbox_;
    Pending pending_;  // After inbox_, so that it is joined before that is freed.
};

}  // namespace

std::unique_ptr<Pipeline> ordered_reduce(const Tokens& tokens, const ReduceJob& job, Stream& stream) {
    return std::make_unique<OrderedReduce>(tokens, job, stream);
}

}  // namespace weft::detail

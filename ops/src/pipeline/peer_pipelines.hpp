#pragma once

// The pipelines of Overlap::peer. They have the ring's steps and give its bits, so it can stand in for them.
// Each function returns null, on all ranks, if the group has no channel left; or if it has no memory, and
// peer memory was not asked for by name.

#include <memory>

#include "peer/peer_memory.hpp"
#include "pipeline/pipelines.hpp"
#include "pipeline/token_needs.hpp"

namespace weft::detail {

std::unique_ptr<Pipeline> peer_gather(const Tokens& tokens, const TensorView& x,
                                      const OverlapRequest& request, Stream& stream);
std::unique_ptr<Pipeline> peer_reduce(const Tokens& tokens, const ReduceJob& job,
                                      const OverlapRequest& request, Stream& stream);
/// This one has the steps of Overlap::off.
std::unique_ptr<Pipeline> small_all_reduce(const Tokens& tokens, const ReduceJob& job,
                                           const OverlapRequest& request, Stream& stream);

/// Runs `grow`, which is collective and fails on all ranks or none, and says whether it found the memory.
template <class Grow>
bool try_to_grow(const OverlapRequest& request, const Grow& grow) {
    try {
        grow();
        return true;
    } catch (const OutOfMemory&) {
        if (request.overlap == Overlap::peer) {
            throw;
        }
        return false;
    }
}

/// An exchange of rows of this width and type, or null.
template <class PeerExchange>
std::unique_ptr<PeerExchange> open_exchange(const Tokens& tokens, std::int64_t features, DType dtype,
                                            const OverlapRequest& request, Stream& stream) {
    const ExchangeShape shape{tokens.partition(), features, dtype, tokens.spread() == Spread::replicated,
                              request.needs != nullptr ? request.needs->mover() : RowMover()};
    std::unique_ptr<PeerExchange> exchange;
    try_to_grow(request, [&] { exchange = std::make_unique<PeerExchange>(tokens.group(), shape, stream); });
    return exchange && *exchange ? std::move(exchange) : nullptr;
}

}  // namespace weft::detail

#include "pipeline/token_needs.hpp"

#include <utility>

#include <weft/trace_scope.hpp>

#include "kernels/routing/kernels.hpp"

namespace weft::detail {

TokenNeeds::TokenNeeds(Tokens tokens, const TensorView& ids, Partition experts)
    : tokens_(std::move(tokens)), ids_(ids), experts_(std::move(experts)) {
    RoutingKernels::of(tokens_.group().device());
}

RowMover TokenNeeds::mover() const {
    return [this](int peer, const TensorView& source, const TensorView& target, Stream& lane) {
        if (arrival_ != nullptr) {
            arrival_->wait(lane);
        }
        const TraceScope scope("needed tokens", lane);
        move(peer, tokens_.group().rank(), source, target, lane);
    };
}

void TokenNeeds::clear_unsent(int source, const TensorView& slot, Stream& stream) const {
    if (slot.bytes() > 0) {
        move(tokens_.group().rank(), source, {}, slot, stream);
    }
}

void TokenNeeds::move(int owner, int holder, const TensorView& source, const TensorView& target,
                      Stream& stream) const {
    RoutingKernels::of(stream.device())
        .move({.ids = Slots(ids_.rows(tokens_.partition().range(owner))),
               .top_k = static_cast<int>(ids_.size(1)),
               .experts = experts_.range(holder),
               .source = static_cast<const std::byte*>(source.data()),
               .target = static_cast<std::byte*>(target.data()),
               .rows = target.size(0),
               .row_bytes = target.size(1) * size_of(target.dtype())},
              stream);
}

}  // namespace weft::detail

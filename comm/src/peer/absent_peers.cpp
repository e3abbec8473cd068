#include "peer/absent_peers.hpp"

#include <weft/fill.hpp>

#include "backend.hpp"

namespace weft::detail {

AbsentPeers::AbsentPeers(PeerBackend& backend, const Device& device, const SyntheticOptions& options)
    : options_(options),
      data_(options.size),
      sink_(allocate(backend, options.shard_bytes)),
      outward_(device.make_stream({.priority = Priority::high})) {
    for (int rank = 0; rank < options.size; ++rank) {
        if (rank != options.rank) {
            data_[rank] = allocate(backend, options.shard_bytes);
            fill(data_of(rank, {options.shard_bytes}, DType::u8), 0, outward_);
        }
    }
    outward_.synchronize();
}

Bytes AbsentPeers::allocate(PeerBackend& backend, std::int64_t bytes) const {
    return options_.link == SyntheticLink::host ? backend.allocate_on_host(bytes)
                                                : backend.allocate(bytes).data;
}

TensorView AbsentPeers::data_of(int rank, const Shape& shape, DType dtype) const {
    const Check check("synthetic group", outward_.device());
    check.that(rank >= 0 && rank < options_.size && rank != options_.rank, "rank {} is not an absent one",
               rank);
    const TensorView view(data_[rank].get(), dtype, shape, outward_.device().location());
    check.that(view.bytes() <= options_.shard_bytes, "{} is more than its shard_bytes, {}", view,
               options_.shard_bytes);
    return view;
}

void AbsentPeers::trade(const TensorView& outgoing, const TensorView& incoming, int from, Stream& stream) {
    const TensorView source = data_of(from, incoming.shape(), incoming.dtype());
    const bool sends = options_.link == SyntheticLink::host && outgoing.bytes() > 0;
    if (sends) {
        static_cast<void>(data_of(from, outgoing.shape(), outgoing.dtype()));  // The sink is no larger.
        outward_.wait(stream.record());
        outward_.backend().transfer(outgoing.data(), sink_.get(), outgoing.bytes());
    }
    if (incoming.bytes() > 0) {
        stream.backend().transfer(source.data(), incoming.data(), incoming.bytes());
    }
    if (sends) {
        stream.wait(outward_.record());
    }
}

Region AbsentPeers::with_own_part(PeerBackend& backend, std::int64_t bytes, const Bytes& others) const {
    Region region{.parts = std::vector(options_.size, others), .bytes = bytes};
    region.parts[options_.rank] = counted(backend.allocate(bytes).data, bytes, outward_.device());
    return region;
}

Region AbsentPeers::make_controls(PeerBackend& backend, Stream& stream) const {
    Region controls = with_own_part(backend, sizeof(Control), allocate(backend, sizeof(Control)));
    write_control(*Control::initial(), reinterpret_cast<Control*>(controls.of(options_.rank)), stream);
    return controls;
}

Region AbsentPeers::make_region(PeerBackend& backend, std::int64_t bytes) const {
    // Over the host link nothing touches the others' parts: trade() stands in.
    return with_own_part(backend, bytes,
                         options_.link == SyntheticLink::host ? nullptr : allocate(backend, bytes));
}

}  // namespace weft::detail

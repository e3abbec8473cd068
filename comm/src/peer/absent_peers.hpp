#pragma once

#include <vector>

#include "peer/region.hpp"
#include "peer/synthetic_group.hpp"

namespace weft::detail {

/// The memory and the traffic of the other ranks of a SyntheticGroup.
class AbsentPeers {
public:
    AbsentPeers(PeerBackend& backend, const Device& device, const SyntheticOptions& options);

    SyntheticLink link() const { return options_.link; }
    /// As SyntheticGroup::data_of.
    TensorView data_of(int rank, const Shape& shape, DType dtype) const;

    /// Sends `outgoing` away while `incoming` gets the data of rank `from`. Both are contiguous.
    void trade(const TensorView& outgoing, const TensorView& incoming, int from, Stream& stream);

    // In place of the collective ways to make them. The absent ranks share one part.

    Region make_controls(PeerBackend& backend, Stream& stream) const;
    Region make_region(PeerBackend& backend, std::int64_t bytes) const;

private:
    Bytes allocate(PeerBackend& backend, std::int64_t bytes) const;
    Region with_own_part(PeerBackend& backend, std::int64_t bytes, const Bytes& others) const;

    SyntheticOptions options_;
    std::vector<Bytes> data_;  // By rank.
    Bytes sink_;
    Stream outward_;
};

}  // namespace weft::detail

#pragma once

// For benchmarks on one GPU: one process acts as one rank of several, and runs the real pipelines.

#include <cstdint>
#include <memory>

#include <weft/group.hpp>

namespace weft::detail {

class AbsentPeers;

/// Where the absent ranks' memory is.
enum class SyntheticLink : std::uint8_t {
    /// Pinned host memory. Under every strategy, copy engines carry as many bytes out and in as real ranks
    /// would
    /// exchange. A GEMM stores its remote rows locally, and they are copied from there.
    host,
    /// The device's own, for timing what a GEMM does itself. A scatter finds its slots full and their flags
    /// up.
    /// A gather copies within the device; once finished, it can be given to any number of GEMMs.
    local,
};

struct SyntheticOptions {
    int size = 8;
    int rank = 0;
    std::int64_t shard_bytes = 0;  ///< The most that one rank's rows will take.
    SyntheticLink link = SyntheticLink::host;
};

/// A group that can gather and sum, and no more. The other ranks are never late. Group::all_reduce moves a
/// ring's bytes, but they add nothing to it.
class SyntheticGroup {
public:
    /// `device` comes from a Context or from Device::cuda alike.
    SyntheticGroup(const Device& device, const SyntheticOptions& options);

    const Group& group() const { return group_; }
    /// What another rank sends in every call, be it its rows of a gather or its term of this rank's rows: the
    /// start of a block of bytes that is zero at first. Streams of the device can fill it and read it.
    TensorView data_of(int rank, const Shape& shape, DType dtype) const;

private:
    Group group_;
    std::shared_ptr<AbsentPeers> absent_;
};

}  // namespace weft::detail

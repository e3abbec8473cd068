#include "peer/peer_backend.hpp"

#include "check.hpp"

namespace weft::detail {

std::unique_ptr<PeerBackend> make_cuda_peer_backend(const std::shared_ptr<const Roster>& /*roster*/) {
    Check("peer memory").fail("Weft was built without CUDA");
}

}  // namespace weft::detail

#pragma once

#include <memory>

#include "host/link.hpp"
#include "transport.hpp"

namespace weft::detail {

/// Collectives on host memory, built from direct messages. Each element is reduced in rank order, so the
/// result depends neither on the link nor on timing.
std::unique_ptr<Transport> make_host_transport(std::shared_ptr<Link> link, int channel);

}  // namespace weft::detail

#pragma once

#include <cstdint>
#include <memory>

#include <mpi.h>

#include "host/link.hpp"

namespace weft::detail {

/// MPI counts in int, so longer messages travel in pieces of this size.
constexpr std::int64_t default_piece_bytes = std::int64_t{1} << 30;

/// A link over a private duplicate of `communicator`. Starts MPI unless it runs.
std::shared_ptr<Link> make_mpi_link(MPI_Comm communicator, std::int64_t piece_bytes = default_piece_bytes);

}  // namespace weft::detail

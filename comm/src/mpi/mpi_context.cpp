// The ways to make a Context that need MPI.

#include <weft/mpi_interop.hpp>

#include "context_state.hpp"
#include "mpi/mpi_link.hpp"

namespace weft {

Context::Context(const ContextOptions& options) : Context(make_context(MPI_COMM_WORLD, options)) {}

Context make_context(MPI_Comm communicator, const ContextOptions& options) {
    detail::check_options(options);
    return Context(std::make_shared<detail::ContextState>(detail::make_mpi_link(communicator), options));
}

}  // namespace weft

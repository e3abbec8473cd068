#include "host/link.hpp"

#include <string>

#include "check.hpp"

namespace weft::detail {

void throw_size_mismatch(const Operation& operation, int peer, std::int64_t expected, std::int64_t sent) {
    throw CommError(operation.message(fmt::format(
        "expected {} bytes from rank {}, which sent {}: the ranks disagree on the call, or on its "
        "shapes or types",
        expected, peer, sent < 0 ? "more" : std::to_string(sent))));
}

}  // namespace weft::detail

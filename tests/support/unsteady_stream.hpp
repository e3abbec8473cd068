#pragma once

#include <cstdint>

#include <weft/stream.hpp>

namespace weft::test {

/// A stream on which a missing wait shows. It pauses at random between its tasks, and fills memory with NaN
/// when that is allocated and when it is freed. On a GPU, whose kernels need the real thing, it is an
/// ordinary stream.
Stream make_unsteady_stream(const Device& device, std::uint64_t seed);

}  // namespace weft::test

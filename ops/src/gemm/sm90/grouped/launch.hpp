#pragma once

// Grouped products on Hopper: few rows for each group, or quantised weights, go to the streaming kernel, and
// all others to the persistent one. Neither splits k, and both add it up in order and round alike.

#include <vector>

#include "gemm/sm90/claim_counters.hpp"
#include "gemm/sm90/configs.hpp"
#include "kernels/grouped/kernels.hpp"

namespace weft::detail::sm90 {

/// Whether the results are whole, aligned packets of types that the epilogues write.
bool has_packed_results(const GroupedProduct& product);

/// Its d and biases, for either kernel.
OutputRow output_row(const GroupedEpilogue& epilogue);

/// Each returns false, having queued nothing, if its kernel cannot run the product, which has packed results.

bool stream_groups(const GroupedProduct& product, const GpuLimits& gpu, Stream& stream);

bool tile_groups(const GroupedProduct& product, const std::vector<KernelRow>& table, const GpuLimits& gpu,
                 ClaimCounters& counters, Stream& stream);

}  // namespace weft::detail::sm90

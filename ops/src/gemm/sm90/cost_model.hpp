#pragma once

// The rule that stands in for timing, and that picks the few configurations that are worth timing. It is a
// model: its constants are a least-squares fit to about 2,000 timings on an H100 SXM, of MLPs' products with
// 1 to 16,384 rows, each launched behind another with b outside L2. It is typically 5% off.

#include "gemm/sm90/configs.hpp"

namespace weft::detail::sm90 {

double estimate_microseconds(const GemmProblem& problem, const Config& config, const GpuLimits& gpu);

/// Whether the configuration should beat cuBLASLt with the passes that it needs beside its products.
bool beats_blas(const GemmProblem& problem, const Config& config, const GpuLimits& gpu);

/// Whether a problem with block scales is large enough for TileKind::scaled. A shorter launch loses more
/// between other kernels than it gains, which autotuning cannot see.
bool fills_scaled_tiles(const GemmProblem& problem, const GpuLimits& gpu);

}  // namespace weft::detail::sm90

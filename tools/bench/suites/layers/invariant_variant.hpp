#pragma once

// --invariant: a layer's step under GemmPolicy::invariant, beside its default path.

#include "bench/harness/contest.hpp"

namespace weft::bench {

/// Gives the row of the variant "invariant" its time over the default path's, if both were timed.
Outcome with_cost_of_invariance(Outcome outcome);

}  // namespace weft::bench

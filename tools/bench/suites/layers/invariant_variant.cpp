#include "bench/suites/layers/invariant_variant.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace weft::bench {

Outcome with_cost_of_invariance(Outcome outcome) {
    const auto timed = [&](const char* variant) {
        const auto found = std::ranges::find(outcome.results, variant, &Result::variant);
        return found != outcome.results.end() && found->fault.empty() ? &*found : nullptr;
    };
    const Result* const usual = timed("weft");
    if (Result* const invariant = timed("invariant"); invariant != nullptr && usual != nullptr) {
        const double ratio = invariant->timing.median_us / usual->timing.median_us;
        invariant->figures["over_default"] = ratio;
        invariant->plan = fmt::format("{:.3f}x the default path", ratio);
    }
    return outcome;
}

}  // namespace weft::bench

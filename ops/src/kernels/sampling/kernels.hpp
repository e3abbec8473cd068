#pragma once

#include <memory>
#include <variant>

#include <weft/stream.hpp>

#include "kernels/sampling/draw_passes.hpp"
#include "kernels/sampling/loss_passes.hpp"
#include "kernels/support/per_device.hpp"

namespace weft::detail {

/// A pass has teams() items, each for run(team, item); or threads() items, each for run(item). It may have
/// none.
using SamplingPass = std::variant<ListLargest, MergeLargest, WriteLargest, CountDigits, ChooseDigit, TallyIds,
                                  WriteLogSums, PickLogits, WriteLogProbabilities, ListCandidates,
                                  ChooseCandidate, SumDistances, WriteLosses>;

template <class Pass>
concept TeamPass = requires(const Pass& pass) { pass.teams(); };

/// Runs the passes of sampling. A back end only supplies the teams.
class SamplingKernels : public PerDevice<SamplingKernels> {
public:
    static std::shared_ptr<SamplingKernels> for_cpu();
    static std::shared_ptr<SamplingKernels> for_cuda(const Device& device);

    virtual void run(const SamplingPass& pass, Stream& stream) const = 0;
};

}  // namespace weft::detail

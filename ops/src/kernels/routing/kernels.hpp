#pragma once

#include <variant>

#include "kernels/routing/combine.hpp"
#include "kernels/routing/row_move.hpp"
#include "kernels/routing/select_rows.hpp"
#include "kernels/routing/sort.hpp"
#include "kernels/support/per_device.hpp"

namespace weft::detail {

/// Each has count() independent items, and an operator() for one, which both devices call. On a GPU, `lanes`
/// threads call it together.
using RoutingJob = std::variant<ChooseExperts, AuxiliaryLoss, LogitGradients, SortFewSlots, CountSlots,
                                ScanCounts, ScanLoads, PlaceSlots, FindRows, SpreadRows, SelectRows,
                                CombineRows, WeightGradients, AddBiasTerms>;

/// logits [tokens, experts] = x weight' + bias, in f32. The weight has the type of x, or f32.
struct RouterLogits {
    TensorView x{};
    TensorView weight{};
    TensorView bias{};  ///< Optional.
    TensorView logits{};
};

class RoutingKernels : public PerDevice<RoutingKernels> {
public:
    static std::shared_ptr<RoutingKernels> for_cpu();
    static std::shared_ptr<RoutingKernels> for_cuda(const Device& device);

    /// The job may have no items.
    virtual void run(const RoutingJob& job, Stream& stream) const = 0;

    /// The job has rows.
    virtual void move(const RowMove& job, Stream& stream) const = 0;

    /// For few logits, but at least one. The order of the sums depends on the shapes alone, whatever the
    /// strides.
    virtual void compute(const RouterLogits& job, Stream& stream) const = 0;

    /// Runs the sort that suits the number of slots.
    void sort(const SlotSort& job, Stream& stream) const;
};

}  // namespace weft::detail

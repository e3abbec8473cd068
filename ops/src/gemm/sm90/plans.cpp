#include "gemm/sm90/plans.hpp"

#include <algorithm>
#include <set>
#include <tuple>

#include "gemm/sm90/cluster_launch.hpp"
#include "gemm/sm90/cost_model.hpp"
#include "gemm/sm90/grouped/launch.hpp"
#include "gemm/sm90/launches.hpp"
#include "gemm/sm90/scaled/operands.hpp"
#include "gemm/sm90/streaming/plans.hpp"

namespace weft::detail::sm90 {

Sm90Kernels::Sm90Kernels(const Device& device)
    : limits_{.sms = gpu_attribute(cudaDevAttrMultiProcessorCount, device)}, counters_(device) {
    for (const std::vector<KernelRow>& part : {grouped_kernels(), activation_kernels(), wide_kernels(),
                                               scaled_kernels(), slice_kernels(), split_kernels()}) {
        table_.insert(table_.end(), part.begin(), part.end());
    }
    for (const KernelRow& row : table_) {
        load_kernel(row.for_bf16, row.most_shared_bytes, device);
        load_kernel(row.for_f16, row.most_shared_bytes, device);
    }
    load_streaming_kernels(device);
    const KernelRow& any = table_.back();
    for (int size = 1; size <= most_cluster_blocks; ++size) {
        const ClusterLaunch launch(dim3(size), size, any.threads, any.most_shared_bytes, nullptr);
        check_cuda(cudaOccupancyMaxActiveClusters(&limits_.clusters[size], any.for_bf16, launch.config()),
                   "cudaOccupancyMaxActiveClusters", device);
    }
}

SharedPlan Sm90Kernels::make_plan(const GemmProblem& given, const Config& config, const Device& device) {
    const GemmProblem problem = config.tile == TileKind::scaled ? in_pairs(given) : given;
    const CurrentGpu current(device);
    const EpilogueKind epilogue = epilogue_kind(problem, config);
    const KernelRow& row = *std::ranges::find_if(
        table_, [&](const KernelRow& one) { return one.tile == config.tile && one.epilogue == epilogue; });
    if (config.splits_k()) {
        return make_split_plan(problem, config, row, device);
    }
    return make_persistent_plan(problem, config, row, sm_budget(problem, limits_), counters_, device);
}

ArchitectureKernels::Offer Sm90Kernels::offer(const GemmProblem& problem, const Device& device) {
    if (problem.has_block_scales()) {
        Offer offer = offer_streaming(problem, limits_);
        if (fills_scaled_tiles(problem, limits_) && suits_scaled_tiles(problem)) {
            offer.plans.insert(offer.plans.begin(), make_plan(problem, {.tile = TileKind::scaled}, device));
            offer.beats_blas = offer.beats_scaled_blas = true;
        }
        return offer;
    }
    constexpr std::size_t most_plans = 4;
    constexpr double within = 1.2;
    const std::vector<Config> configs = configs_for(problem, limits_);
    Offer offer{.beats_blas = !configs.empty() && beats_blas(problem, configs.front(), limits_)};
    // Configurations that cut up the work alike differ in how they overlap other launches, which timing
    // cannot see.
    std::set<std::tuple<TileKind, int, int, int, bool>> cuts;
    for (const Config& config : configs) {
        if (offer.plans.size() < most_plans && config.microseconds <= within * configs.front().microseconds &&
            cuts.emplace(config.tile, config.rows, config.box_columns, config.splits, config.shares_b)
                .second) {
            offer.plans.push_back(make_plan(problem, config, device));
        }
    }
    return offer;
}

bool Sm90Kernels::run(const GroupedProduct& product, Stream& stream) {
    constexpr std::int64_t most_streamed_mean = 48;  // Of the groups' rows.
    if (!has_packed_results(product)) {
        return false;
    }
    const bool prefers_tiles = product.groups.mean_rows() > most_streamed_mean;
    const auto tile = [&] { return tile_groups(product, table_, limits_, counters_, stream); };
    return (prefers_tiles && tile()) || stream_groups(product, limits_, stream) || (!prefers_tiles && tile());
}

}  // namespace weft::detail::sm90

namespace weft::detail {

std::unique_ptr<ArchitectureKernels> load_sm90_kernels(const Device& device) {
    // Older drivers refuse parameters of more than 4 KiB.
    if (gpu_attribute(cudaDevAttrComputeCapabilityMajor, device) != 9 || driver_version() < 12010) {
        return nullptr;
    }
    return std::make_unique<sm90::Sm90Kernels>(device);
}

}  // namespace weft::detail

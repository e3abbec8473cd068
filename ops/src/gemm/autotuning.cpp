#include "gemm/autotuning.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iterator>
#include <numeric>
#include <utility>

#include <weft/fill.hpp>

#include "backend.hpp"
#include "check.hpp"
#include "gemm/problem_views.hpp"
#include "scalar.hpp"

namespace weft::detail {

namespace {

std::int64_t address_of(const TensorView* view) {
    return reinterpret_cast<std::intptr_t>(view->data());
}

/// Moves each run of views whose extents touch into one new buffer.
std::vector<Buffer> relocate(std::vector<TensorView*> views, Stream& stream) {
    constexpr std::int64_t alignment = 256;
    std::sort(views.begin(), views.end(),
              [](auto* left, auto* right) { return address_of(left) < address_of(right); });
    std::vector<Buffer> buffers;
    for (auto first = views.begin(); first != views.end();) {
        const std::int64_t begin = address_of(*first) / alignment * alignment;
        std::int64_t end = address_of(*first);
        auto last = first;
        for (; last != views.end() && address_of(*last) <= end; ++last) {
            end = std::max(end, address_of(*last) + extent_in_bytes(**last));
        }
        // cuBLASLt reads the whole aligned vector that holds a matrix's last element.
        const std::int64_t bytes = ceil_div(end - begin, alignment) * alignment;
        auto* base = static_cast<std::byte*>(buffers.emplace_back(bytes, stream).data());
        for (; first != last; ++first) {
            TensorView& view = **first;
            view = TensorView(base + (address_of(&view) - begin), view.dtype(), view.shape(), view.strides(),
                              view.location());
        }
    }
    return buffers;
}

/// Values whose products come out near 1. FP8 ones use their type's range, and leave that to the scales.
FillValues scratch_values(ViewRole role, DType dtype, std::int64_t k) {
    constexpr float fp8_deviation = 64;
    constexpr float nibble_deviation = 4;
    const Extent extent = role.extent;
    const float weight_deviation = 1 / std::sqrt(static_cast<float>(k));
    if (extent == Extent::one) {
        return {.offset = std::sqrt(weight_deviation) / fp8_deviation};
    }
    if (extent == Extent::m_by_any) {
        return {.offset = 1 / fp8_deviation};
    }
    if (extent == Extent::weight_scales) {
        const float scale =
            weight_deviation / (is_4_bit(role.scaled_type) ? nibble_deviation : fp8_deviation);
        return {.offset = dtype == DType::u8 ? 127 + std::round(std::log2(scale)) : scale};
    }
    if (dtype == DType::u8) {  // Pairs of 4-bit elements or zero points.
        return {.kind = FillValues::Kind::uniform, .scale = 256};
    }
    const float deviation = extent == Extent::k_by_n ? weight_deviation : 1.0F;
    return {.kind = FillValues::Kind::normal, .scale = is_fp8(dtype) ? fp8_deviation : deviation};
}

double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

std::vector<TensorView*> weights_of(GemmProblem& problem) {
    std::vector<TensorView*> weights;
    for_each_view(problem, [&](ViewRole role, TileIndex, TensorView& view) {
        if (view && role.extent == Extent::k_by_n) {
            weights.push_back(&view);
        }
    });
    return weights;
}

/// Moves `views` and the tensors that `chosen` accepts to new memory, and fills the latter.
void renew(GemmProblem& problem, bool (*chosen)(Extent), std::vector<TensorView*> views,
           std::vector<Buffer>& memory, Stream& stream) {
    for_each_view(problem, [&](ViewRole role, TileIndex, TensorView& view) {
        if (view && chosen(role.extent)) {
            views.push_back(&view);
        }
    });
    std::ranges::move(relocate(views, stream), std::back_inserter(memory));

    // Zeros draw less power than real data, and would flatter some kernels.
    std::uint64_t seed = 0;
    for_each_view(problem, [&](ViewRole role, TileIndex, const TensorView& view) {
        if (view && chosen(role.extent)) {
            FillValues values = scratch_values(role, view.dtype(), problem.k());
            values.seed = ++seed;
            stream.backend().fill(view, view.strides(), values);
        }
    });
}

bool belongs_to_weight(Extent extent) {
    return extent == Extent::k_by_n || extent == Extent::weight_scales ||
           extent == Extent::weight_zero_points;
}

/// Below this a GEMM takes about as long as its launch, whatever the plan.
bool is_worth_tuning(const GemmProblem& problem) {
    constexpr std::int64_t narrowest_tile = 64;
    constexpr double fewest_products = 1 << 27;
    const auto padded = [&](std::int64_t size) {
        return static_cast<double>(std::max(size, narrowest_tile));
    };
    return padded(problem.m()) * padded(problem.n()) * static_cast<double>(problem.k()) >= fewest_products;
}

}  // namespace

ScratchProblem::ScratchProblem(GemmProblem original, Stream& stream) : problem(std::move(original)) {
    std::vector<TensorView*> views;
    for (ColumnSum& job : problem.column_sums) {
        views.insert(views.end(), {&job.matrix, &job.sums});
    }
    renew(problem, [](Extent) { return true; }, views, memory, stream);
}

std::size_t chain_length(std::int64_t m, const std::vector<TensorView*>& weights) {
    constexpr std::int64_t most_extra_bytes = std::int64_t{384} << 20;
    constexpr double most_products = 1e11;  // About 300 microseconds on an H100.
    std::int64_t bytes = 1;
    double products = 0;
    for (const TensorView* tile : weights) {
        bytes += extent_in_bytes(*tile);
        products += static_cast<double>(m) * static_cast<double>(tile->element_count());
    }
    return products > most_products
               ? 1
               : static_cast<std::size_t>(1 + std::min<std::int64_t>(most_extra_bytes / bytes, 3));
}

void renew_weights(const std::vector<TensorView*>& weights, std::vector<Buffer>& memory, Stream& stream) {
    std::ranges::move(relocate(weights, stream), std::back_inserter(memory));
    for (const TensorView* tile : weights) {
        stream.backend().fill(*tile, tile->strides(),
                              scratch_values({"b", Extent::k_by_n}, tile->dtype(), tile->size(0)));
    }
}

std::size_t fastest(std::size_t count, std::size_t launches, double head_start, Stream& stream,
                    const std::function<void(std::size_t, std::size_t)>& run) {
    constexpr std::size_t rounds_between_cuts = 3;
    constexpr int stages = 3;
    constexpr double keep_within = 1.06;
    constexpr double near_tie = 0.99;
    if (count == 1) {
        return 0;
    }
    // Reading this empties the cache, as a model's other layers would, and lets the host queue a launch
    // before the device needs it. Writing would leave lines that the next launch must write back.
    const Tensor cache_sweep({8192, 8192}, DType::bf16, stream);
    const Tensor sweep_sums({cache_sweep.size(1)}, DType::f32, stream);
    fill(cache_sweep, 0, stream);

    std::vector<std::size_t> contenders(count);
    std::iota(contenders.begin(), contenders.end(), 0);
    std::vector<std::vector<double>> seconds(count);
    for (int stage = 0; stage < stages && contenders.size() > 1; ++stage) {
        std::vector<std::pair<Event, Event>> spans;
        for (std::size_t i = 0; i < rounds_between_cuts * contenders.size(); ++i) {
            for (std::size_t launch = 0; launch < launches; ++launch) {
                column_sums({cache_sweep, sweep_sums}, stream);
            }
            Event start = stream.record({.timed = true});
            for (std::size_t launch = 0; launch < launches; ++launch) {
                run(contenders[i % contenders.size()], launch);
            }
            spans.emplace_back(std::move(start), stream.record({.timed = true}));
        }
        stream.synchronize();
        for (std::size_t i = 0; i < spans.size(); ++i) {
            const std::size_t contender = contenders[i % contenders.size()];
            const double each = spans[i].second.seconds_since(spans[i].first) / static_cast<double>(launches);
            seconds[contender].push_back(contender == 0 ? std::max(each - head_start, each / 2) * near_tie
                                                        : each);
        }
        std::stable_sort(contenders.begin(), contenders.end(), [&](std::size_t left, std::size_t right) {
            return median(seconds[left]) < median(seconds[right]);
        });
        const double cut = median(seconds[contenders.front()]) * keep_within;
        std::erase_if(contenders, [&](std::size_t contender) { return median(seconds[contender]) > cut; });
    }
    return contenders.front();
}

SharedPlan autotune(const GemmProblem& problem, const GemmPlans& plans, Stream& stream) {
    try {
        ScratchProblem scratch(problem, stream);
        if (!problem.policy.tune || !is_worth_tuning(problem)) {
            plans.front()->prepare(scratch.problem, stream);
            plans.front()->run(scratch.problem, stream);
            return plans.front();
        }
        scratch.problem.tunes_blas = true;
        for (const SharedPlan& plan : plans) {
            plan->prepare(scratch.problem, stream);
            plan->run(scratch.problem, stream);
        }
        scratch.problem.tunes_blas = false;
        if (plans.size() == 1) {
            return plans.front();
        }
        std::vector<GemmProblem> chain(chain_length(problem.m(), weights_of(scratch.problem)),
                                       scratch.problem);
        for (std::size_t launch = 1; launch < chain.size(); ++launch) {
            renew(chain[launch], belongs_to_weight, {}, scratch.memory, stream);
        }
        // A chain of one GEMM hides part of what a plan costs the different GEMM that follows it in a model.
        constexpr double head_start = 1.3e-6;
        return plans[fastest(
            plans.size(), chain.size(), head_start, stream,
            [&](std::size_t i, std::size_t launch) { plans[i]->run(chain[launch], stream); })];
    } catch (const OutOfMemory&) {
        return plans.front();  // The real problem may still fit.
    }
}

}  // namespace weft::detail

#include "layers/experts/routes.hpp"

#include <algorithm>
#include <array>

#include <weft/copy.hpp>
#include <weft/trace_scope.hpp>

#include "gemm/grouped/grouped_multiplier.hpp"
#include "gemm/prepared_gemm.hpp"
#include "kernels/column_sums/kernels.hpp"

namespace weft::detail {
namespace {

/// A router picks an expert once. The caller's ids may repeat one.
std::int64_t most_rows_per_token(const RoutingRule& rule, Range held, const Routing& given) {
    return given.ids && !held.empty() ? rule.top_k : std::min(rule.top_k, held.size());
}

bool is_laid_out_as_new(const TensorView& view) {
    return view.is_contiguous() && reinterpret_cast<std::uintptr_t>(view.data()) % 256 == 0;
}

}  // namespace

Routes::Routes(const Tokens& tokens, const RoutingRule& rule, const MoeSizes& sizes, const Routing& given,
               Stream& stream)
    : tokens_(tokens),
      rule_(rule),
      sizes_(sizes),
      rows_per_token_(most_rows_per_token(rule, sizes.experts, given)),
      table_({tokens.total(), 2 * rule.top_k + (sizes.has_shared_router ? 1 : 0)}, DType::i32, stream),
      slot_rows_({tokens.total(), rule.top_k}, DType::i32, stream),
      row_tokens_({tokens.total() * rows_per_token_}, DType::i32, stream),
      row_weights_({most_rows(), 1}, DType::f32, stream),
      loads_({rule.experts}, DType::i32, stream),
      offsets_({sizes.experts.size() + 1}, DType::i32, stream),
      bounds_({2, sizes.experts.size()}, DType::i32, stream) {
    RoutingKernels::of(stream.device());
    if (!given.weights) {
        logits_ = Tensor({own_tokens().size(), rule.experts}, DType::f32, stream);
    }
    if (given.auxiliary_loss) {
        ColumnSumKernels::of(stream.device());
        probabilities_ = Tensor(logits_.shape(), DType::f32, stream);
    }
}

Range Routes::own_tokens() const {
    return tokens_.spread() == Spread::scattered ? tokens_.block() : Range{0, tokens_.total()};
}

float Routes::loss_factor() const {
    const auto count = static_cast<double>(std::max<std::int64_t>(tokens_.total(), 1));
    return static_cast<float>(static_cast<double>(rule_.experts) / count / count);
}

TensorView Routes::weights() const {
    return TensorView(table_.data(), DType::f32, table_.shape(), table_.location())
        .columns({rule_.top_k, table_.size(1)});
}

TensorView Routes::shared_weights() const {
    return sizes_.has_shared_router ? weights().columns({rule_.top_k, rule_.top_k + 1}) : TensorView();
}

void Routes::compute_logits(const TensorView& x, const LinearTensors& router, const TensorView& logits,
                            GemmPolicy policy, Stream& stream) const {
    constexpr std::int64_t few_logits = 8192;
    if (policy.invariant) {  // The kernels below follow from the number of tokens.
        GroupedMultiplier(stream.device())
            .run(GroupedProduct::by_rows(
                     Groups::single({0, x.size(0)}), router.weight.dtype(), GroupedOperand::gathered(x),
                     Direction::forward, {router.weight}, {},
                     {.d = StackedMatrix(logits), .bias = MatrixRef(router.bias), .is_invariant = true}),
                 stream);
        return;
    }
    if (logits.element_count() <= few_logits) {
        if (logits.element_count() > 0) {
            RoutingKernels::of(stream.device()).compute({x, router.weight, router.bias, logits}, stream);
        }
        return;
    }
    // Ranks that hold the same token must choose the same experts for it. So each solves the same problem:
    // untuned, and laid out alike.
    const bool must_agree = tokens_.group().size() > 1 && !is_gathered();
    policy.tune = policy.tune && !must_agree;
    policy.allow_tf32 = false;
    std::array<Tensor, 3> copies;
    const auto staged = [&](const TensorView& view, DType dtype, Tensor& room) -> TensorView {
        if (!view || (view.dtype() == dtype && (!must_agree || is_laid_out_as_new(view)))) {
            return view;
        }
        room = Tensor(view.shape(), dtype, stream);
        copy(view, room, stream);
        return static_cast<const TensorView&>(room);
    };
    const DType dtype = router.weight.dtype();  // An f32 router is not rounded to the working type.
    PreparedGemm(
        {.a = Operand(staged(x, dtype, copies[0])),
         .b = Operand(staged(router.weight, dtype, copies[1]).transposed()),
         .d = Output{logits, LinearEpilogue{.bias = staged(router.bias, router.bias.dtype(), copies[2])}},
         .policy = policy},
        stream)
        .run(stream);
}

Pending Routes::choose(const TensorView& x, const MoeTensors& tensors, const Routing& given,
                       const GemmPolicy& policy, Stream& stream) {
    const TraceScope scope("router", stream);
    const Range own = own_tokens();
    const TensorView shared = shared_weights().rows(own);  // Holds its logits at first.
    if (logits_) {
        compute_logits(x, tensors.router, logits_, policy, stream);
    }
    if (shared) {
        compute_logits(x, tensors.shared_router, shared, policy, stream);
    }
    const ChooseExperts choice{.rule = rule_,
                               .tokens = own.size(),
                               .logits = MatrixRef(logits_),
                               .choice_bias = MatrixRef(tensors.choice_bias),
                               .shared_logits = MatrixRef(shared),
                               .given_ids = MatrixRef(given.ids.as_matrix()),
                               .given_weights = MatrixRef(given.weights.as_matrix()),
                               .ids = Slots(ids().rows(own)),
                               .weights = MatrixRef(weights().rows(own)),
                               .probabilities = MatrixRef(probabilities_)};
    const RoutingKernels& kernels = RoutingKernels::of(stream.device());
    if (sorts_with_choice()) {
        kernels.run(SortFewSlots{slot_sort(), choice}, stream);
    } else {
        kernels.run(choice, stream);
    }
    if (!is_gathered()) {
        return {};
    }
    const CallScope advice = tokens_.advise();
    return tokens_.group().all_gather_async(table_.rows(own), table_, stream,
                                            {.partition = tokens_.partition()});
}

bool Routes::is_gathered() const {
    return tokens_.spread() == Spread::scattered && tokens_.group().size() > 1;
}

bool Routes::sorts_with_choice() const {
    return !is_gathered() && tokens_.total() <= SortFewSlots::most_chosen_tokens &&
           tokens_.total() * rule_.experts <= SortFewSlots::most_chosen_logits &&
           SortFewSlots::takes(slot_sort());
}

SlotSort Routes::slot_sort() const {
    return {.ids = Slots(ids()),
            .weights = MatrixRef(weights()),
            .tokens = static_cast<int>(tokens_.total()),
            .top_k = static_cast<int>(rule_.top_k),
            .experts = static_cast<int>(rule_.experts),
            .held = sizes_.experts,
            .loads = elements_of<std::int32_t>(loads_),
            .offsets = elements_of<std::int32_t>(offsets_),
            .rows = Slots(slot_rows_),
            .row_tokens = elements_of<std::int32_t>(row_tokens_),
            .row_weights = elements_of<float>(row_weights_)};
}

void Routes::sort(Stream& stream) const {
    if (!sorts_with_choice()) {
        const TraceScope scope("sort by expert", stream);
        RoutingKernels::of(stream.device()).sort(slot_sort(), stream);
    }
}

std::optional<TokenNeeds> Routes::token_needs(ExpertSplit split) const {
    if (!is_gathered() || split != ExpertSplit::experts || sizes_.shared_hidden) {
        return std::nullopt;
    }
    return TokenNeeds(tokens_, ids(), expert_partition(tokens_.group(), rule_.experts, sizes_.whole_slices));
}

Groups Routes::groups_of(Range tokens, Stream& stream) const {
    Groups groups = Groups::from_offsets(offsets_, most_rows());
    if (tokens.size() < tokens_.total()) {
        auto* bounds = elements_of<std::int32_t>(bounds_);
        RoutingKernels::of(stream.device())
            .run(
                FindRows{groups.count, groups.begins, elements_of<std::int32_t>(row_tokens_), tokens, bounds},
                stream);
        groups.begins = bounds;
        groups.ends = bounds + groups.count;
        groups.most_rows = tokens.size() * rows_per_token_;
    }
    groups.usual_rows = ceil_div(tokens.size() * rule_.top_k * groups.count, rule_.experts);
    return groups;
}

void Routes::report(const Routing& wanted, Stream& stream) {
    const auto give = [&](const TensorView& values, const TensorView& output) {
        if (output) {
            copy(values, output, stream);
        }
    };
    give(ids().rows(own_tokens()), wanted.chosen_ids.as_matrix());
    give(weights().rows(own_tokens()).columns({0, rule_.top_k}), wanted.chosen_weights.as_matrix());
    give(loads_, wanted.loads);
    if (!wanted.auxiliary_loss) {
        return;
    }
    const Tensor sums({rule_.experts}, DType::f32, stream);
    column_sums({probabilities_, sums}, stream);
    probabilities_ = {};
    if (is_gathered()) {
        tokens_.group().all_reduce(sums, sums, stream);
    }
    RoutingKernels::of(stream.device())
        .run(AuxiliaryLoss{rule_.experts, loss_factor(), elements_of<std::int32_t>(loads_),
                           elements_of<float>(sums), elements_of<float>(wanted.auxiliary_loss)},
             stream);
}

void Routes::set_stream(Stream& stream) {
    for (Tensor* tensor :
         {&table_, &logits_, &slot_rows_, &row_tokens_, &row_weights_, &loads_, &offsets_, &bounds_}) {
        if (*tensor) {
            tensor->set_stream(stream);
        }
    }
}

}  // namespace weft::detail

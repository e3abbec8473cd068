#include "layers/loss/chunked_loss.hpp"

#include <algorithm>

#include <weft/copy.hpp>
#include <weft/fill.hpp>

#include "gemm/plan.hpp"
#include "kernels/sampling/kernels.hpp"
#include "kernels/support/chunks.hpp"
#include "layers/common/invariant/rules.hpp"
#include "layers/vocabulary/operands.hpp"

namespace weft::detail {
namespace {

constexpr std::int64_t ids_per_packet = 8;

/// Rows of logits start on 16-byte boundaries, which the fast GEMMs need, whatever the vocabulary.
std::int64_t logit_stride(std::int64_t ids) {
    return ceil_div(ids, ids_per_packet) * ids_per_packet;
}

bool has_separate_gradient(const LossTensors& tensors, DType logit_type) {
    return tensors.d_losses && logit_type != tensors.x.dtype();
}

/// A separate gradient takes at most half of the budget, and leaves the rest to the logits. Every chunk reads
/// and writes the weight's whole gradient, so long chunks are worth making their logits in parts.
std::int64_t tokens_per_part(const LossTensors& tensors, DType logit_type, std::int64_t chunk_tokens,
                             std::int64_t stride, std::int64_t max_bytes) {
    if (!has_separate_gradient(tensors, logit_type)) {
        return chunk_tokens;
    }
    return rows_per_chunk(chunk_tokens, stride * size_of(logit_type),
                          max_bytes - chunk_tokens * stride * size_of(tensors.x.dtype()));
}

}  // namespace

RunningGradient::RunningGradient(const TensorView& gradient, bool has_several_chunks, Stream& stream)
    : gradient_(gradient), sum_(gradient) {
    if (gradient && has_several_chunks && gradient.dtype() != DType::f32) {
        // In the gradient's own layout, so that the copies are no transpositions.
        const bool is_in_out = gradient.axes() == 2 && gradient.stride(0) < gradient.stride(1);
        const WeightLayout layout = is_in_out ? WeightLayout::in_out : WeightLayout::out_in;
        storage_ = Tensor(reoriented(gradient, layout).shape(), DType::f32, stream);
        sum_ = reoriented(storage_, layout);
    }
}

void RunningGradient::load(Stream& stream) const {
    if (storage_) {
        copy(gradient_, sum_, stream);
    }
}

bool RunningGradient::take_last_term(const TensorView& a, const TensorView& b, const GemmPolicy& policy,
                                     Stream& stream) {
    if (storage_ && gradient_.element_count() > 0) {
        const GemmProblem problem{
            .a = a, .b = b, .d = Output{gradient_, LinearEpilogue{.residual = sum_}}, .policy = policy};
        // The unfused plan would make the term in a second f32 copy.
        if (last_term_.emplace(problem, stream).describe() == unfused_plan()->name()) {
            last_term_.reset();
        }
    }
    return last_term_.has_value();
}

void RunningGradient::store(Stream& stream) {
    if (last_term_) {
        last_term_->run(stream);
    } else if (storage_) {
        copy(sum_, gradient_, stream);
    }
}

ChunkedLoss::ChunkedLoss(const Group& group, const Partition& vocabulary, const LossTensors& tensors,
                         Stream& stream, const LinearCrossEntropyOptions& options)
    : group_(group),
      tensors_(tensors),
      options_(options),
      targets_(target_ids(group, vocabulary, tensors.targets, options.loss.ignore_index, stream)),
      logit_type_(options.f32_logits ? DType::f32 : tensors.x.dtype()),
      chunk_tokens_(rows_per_chunk(tensors.x.size(0),
                                   logit_stride(vocabulary.largest_size()) * size_of(logit_type_),
                                   options.max_logit_bytes)),
      part_tokens_(tokens_per_part(tensors, logit_type_, chunk_tokens_,
                                   logit_stride(vocabulary.largest_size()), options.max_logit_bytes)),
      weights_({&tensors.head, 1}, tensors.x.dtype(), stream),
      weight_gradient_(tensors.head.weight_gradient, chunk_tokens_ < tensors.x.size(0), stream),
      bias_gradient_(tensors.head.bias_gradient, chunk_tokens_ < tensors.x.size(0), stream),
      logits_({part_tokens_, logit_stride(targets_.own.size())}, logit_type_, stream),
      summaries_(room_for<LogitSummary>(group.size() * part_tokens_, stream)),
      softmaxes_(room_for<Softmax>(part_tokens_, stream)),
      chunk_fault_(room_for<IdFault>(1, stream)) {
    if (has_separate_gradient(tensors, logit_type_)) {
        d_logits_ = Tensor({chunk_tokens_, logits_.size(1)}, tensors.x.dtype(), stream);
    }
    if (options.policy.invariant) {
        SamplingKernels::of(stream.device());  // Loads them before any wait is queued.
    }
    const std::int64_t total = tensors.x.size(0);
    // Without tokens there is one empty chunk, which zeroes the gradients and meets the other ranks.
    for (std::int64_t begin = 0; begin < total || chunks_.empty(); begin += chunk_tokens_) {
        chunks_.push_back(prepare_chunk({begin, std::min(begin + chunk_tokens_, total)}, stream));
    }
}

ChunkedLoss::Chunk ChunkedLoss::prepare_chunk(Range tokens, Stream& stream) {
    const TensorView x = tensors_.x.rows(tokens);
    const TensorView d_logits =
        (d_logits_ ? d_logits_ : logits_).rows({0, tokens.size()}).columns({0, targets_.own.size()});
    Chunk chunk;
    for (std::int64_t begin = 0; begin < tokens.size() || chunk.parts.empty(); begin += part_tokens_) {
        const std::int64_t end = std::min(begin + part_tokens_, tokens.size());
        chunk.parts.push_back(
            prepare_part({tokens.begin + begin, tokens.begin + end}, d_logits.rows({begin, end}), stream));
    }
    const GemmPolicy policy = for_gradients(options_.policy);
    if (tensors_.dx) {
        chunk.dx.emplace(
            GemmProblem{
                .a = d_logits, .b = weights_[0], .d = Output{tensors_.dx.rows(tokens)}, .policy = policy},
            stream);
    }
    LinearTensors sums{.weight_gradient = weight_gradient_.sum(), .bias_gradient = bias_gradient_.sum()};
    if (tokens.end == tensors_.x.size(0) &&
        weight_gradient_.take_last_term(d_logits.transposed(), x, policy, stream)) {
        sums.weight_gradient = {};
    }
    if (any_gradient({&sums, 1})) {
        chunk.parameters.emplace(
            group_, std::span(&sums, 1), std::span(&d_logits, 1), x, stream,
            GradientOptions{.accumulate = options_.accumulate || tokens.begin > 0, .policy = policy});
    }
    return chunk;
}

ChunkedLoss::Part ChunkedLoss::prepare_part(Range tokens, const TensorView& d_logits, Stream& stream) const {
    const std::int64_t ids = targets_.own.size();
    Part part{tokens, logits_.rows({0, tokens.size()}).columns({0, ids}), d_logits};
    const auto add_gemm = [&](const Operand& weight, Range own) {
        const TensorView bias = tensors_.head.bias ? tensors_.head.bias.rows(own) : TensorView();
        part.gemms.emplace_back(
            GemmProblem{.a = tensors_.x.rows(tokens),
                        .b = weight.transposed(),
                        .d = Output{part.logits.columns(own), LinearEpilogue{.bias = bias}},
                        .policy = options_.policy},
            stream);
    };
    // The fast GEMMs write only whole packets, so the last few ids get a GEMM of their own.
    const std::int64_t bulk = ids / ids_per_packet * ids_per_packet;
    const Operand& weight = weights_[0];
    if (bulk == ids || bulk == 0 || weight.scale) {
        add_gemm(weight, {0, ids});
    } else {
        for (const Range own : {Range{0, bulk}, Range{bulk, ids}}) {
            add_gemm(weight.values.rows(own), own);
        }
    }
    return part;
}

void ChunkedLoss::start(Stream& stream) const {
    weights_.cast(stream);
    if (options_.accumulate) {
        weight_gradient_.load(stream);
        bias_gradient_.load(stream);
    }
    // A chunk numbers its tokens from 0. So bad targets are reported here, and the chunks' reports go unread.
    fill(chunk_fault_, 0, stream);
    if (chunk_tokens_ > 0) {
        vocabulary_kernels(stream).report_bad_ids(targets_, tensors_.targets.size(0), stream);
    }
}

void ChunkedLoss::run(Stream& stream) {
    for (Chunk& chunk : chunks_) {
        for (Part& part : chunk.parts) {
            for (PreparedGemm& gemm : part.gemms) {
                gemm.run(stream);
            }
            run_loss(part, stream);
        }
        if (chunk.dx) {
            chunk.dx->run(stream);
        }
        if (chunk.parameters && &chunk != &chunks_.back()) {
            chunk.parameters->run(stream);
        }
    }
}

void ChunkedLoss::run_loss(const Part& part, Stream& stream) const {
    const Range tokens = part.tokens;
    LossRows rows{.targets = targets_,
                  .smoothing = options_.loss.label_smoothing,
                  .tokens = tokens.size(),
                  .rank = group_.rank(),
                  .ranks = group_.size(),
                  .softmaxes = static_cast<Softmax*>(softmaxes_.data()),
                  .summaries = static_cast<LogitSummary*>(summaries_.data())};
    rows.targets.ids = IdsRef(tensors_.targets.rows(tokens));
    rows.targets.fault = static_cast<IdFault*>(chunk_fault_.data());
    const TensorView losses = tensors_.losses.rows(tokens);
    const TensorView d_losses =
        tensors_.d_losses && part.logits.element_count() > 0 ? tensors_.d_losses.rows(tokens) : TensorView();
    const VocabularyKernels& kernels = vocabulary_kernels(stream);
    if (d_losses && group_.size() == 1 && !options_.policy.invariant) {
        kernels.losses_and_gradients(rows, part.logits, d_losses, losses, part.d_logits, stream);
        return;
    }
    if (options_.policy.invariant) {
        compute_invariant_losses(group_, rows, part.logits, losses, stream);
    } else {
        compute_losses(group_, rows, part.logits, summaries_.rows({0, group_.size() * tokens.size()}), losses,
                       stream);
    }
    if (d_losses) {
        kernels.logit_gradients(rows, part.logits, d_losses, part.d_logits, stream);
    }
}

void ChunkedLoss::finish(Stream& stream) {
    if (std::optional<ParameterGradients>& last = chunks_.back().parameters) {
        last->run(stream);
    }
    weight_gradient_.store(stream);
    bias_gradient_.store(stream);
}

}  // namespace weft::detail

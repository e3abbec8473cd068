#include "layers/loss/chunked_loss.hpp"

#include <algorithm>

#include <weft/copy.hpp>
#include <weft/fill.hpp>

#include "kernels/sampling/kernels.hpp"
#include "kernels/support/chunks.hpp"
#include "layers/common/invariant/rules.hpp"
#include "layers/vocabulary/operands.hpp"

namespace weft::detail {
namespace {

/// Rows of logits start on 16-byte boundaries, which the fast GEMMs need, whatever the vocabulary.
std::int64_t logit_stride(std::int64_t ids) {
    return ceil_div<std::int64_t>(ids, 8) * 8;
}

bool has_separate_gradient(const LossTensors& tensors, DType logit_type) {
    return tensors.d_losses && logit_type != tensors.x.dtype();
}

std::int64_t bytes_per_logit(const LossTensors& tensors, DType logit_type) {
    return size_of(logit_type) +
           (has_separate_gradient(tensors, logit_type) ? size_of(tensors.x.dtype()) : 0);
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

void RunningGradient::store(Stream& stream) const {
    if (storage_) {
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
      chunk_tokens_(rows_per_chunk(
          tensors.x.size(0), logit_stride(vocabulary.largest_size()) * bytes_per_logit(tensors, logit_type_),
          options.max_logit_bytes)),
      weights_({&tensors.head, 1}, tensors.x.dtype(), stream),
      weight_gradient_(tensors.head.weight_gradient, chunk_tokens_ < tensors.x.size(0), stream),
      bias_gradient_(tensors.head.bias_gradient, chunk_tokens_ < tensors.x.size(0), stream),
      logits_({chunk_tokens_, logit_stride(targets_.own.size())}, logit_type_, stream),
      summaries_(room_for<LogitSummary>(group.size() * chunk_tokens_, stream)),
      softmaxes_(room_for<Softmax>(chunk_tokens_, stream)),
      chunk_fault_(room_for<IdFault>(1, stream)) {
    if (has_separate_gradient(tensors, logit_type_)) {
        d_logits_ = Tensor(logits_.shape(), tensors.x.dtype(), stream);
    }
    if (options.policy.invariant) {
        SamplingKernels::of(stream.device());  // Loads them before any wait is queued.
    }
    const GemmPolicy gradient_policy = for_gradients(options.policy);
    const LinearTensors sums{.weight_gradient = weight_gradient_.sum(),
                             .bias_gradient = bias_gradient_.sum()};
    const std::int64_t total = tensors.x.size(0);
    // Without tokens there is one empty chunk, which zeroes the gradients and meets the other ranks.
    for (std::int64_t begin = 0; begin < total || chunks_.empty(); begin += chunk_tokens_) {
        const Range tokens{begin, std::min(begin + chunk_tokens_, total)};
        const TensorView x = tensors.x.rows(tokens);
        const TensorView d_logits = d_logits_of(tokens);
        const GemmProblem forward{.a = x,
                                  .b = weights_[0].transposed(),
                                  .d = Output{logits_of(tokens), LinearEpilogue{.bias = tensors.head.bias}},
                                  .policy = options.policy};
        Chunk& chunk = chunks_.emplace_back(Chunk{tokens, PreparedGemm(forward, stream)});
        if (tensors.dx) {
            chunk.dx.emplace(GemmProblem{.a = d_logits,
                                         .b = weights_[0],
                                         .d = Output{tensors.dx.rows(tokens)},
                                         .policy = gradient_policy},
                             stream);
        }
        if (any_gradient({&sums, 1})) {
            chunk.parameters.emplace(
                group, std::span(&sums, 1), std::span(&d_logits, 1), x, stream,
                GradientOptions{.accumulate = options.accumulate || begin > 0, .policy = gradient_policy});
        }
    }
}

TensorView ChunkedLoss::logits_of(Range tokens) const {
    return logits_.rows({0, tokens.size()}).columns({0, targets_.own.size()});
}

TensorView ChunkedLoss::d_logits_of(Range tokens) const {
    return (d_logits_ ? d_logits_ : logits_).rows({0, tokens.size()}).columns({0, targets_.own.size()});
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
        chunk.logits.run(stream);
        run_loss(chunk.tokens, stream);
        if (chunk.dx) {
            chunk.dx->run(stream);
        }
        if (chunk.parameters && &chunk != &chunks_.back()) {
            chunk.parameters->run(stream);
        }
    }
}

void ChunkedLoss::run_loss(Range tokens, Stream& stream) const {
    LossRows rows{.targets = targets_,
                  .smoothing = options_.loss.label_smoothing,
                  .tokens = tokens.size(),
                  .rank = group_.rank(),
                  .ranks = group_.size(),
                  .softmaxes = static_cast<Softmax*>(softmaxes_.data()),
                  .summaries = static_cast<LogitSummary*>(summaries_.data())};
    rows.targets.ids = IdsRef(tensors_.targets.rows(tokens));
    rows.targets.fault = static_cast<IdFault*>(chunk_fault_.data());
    const TensorView logits = logits_of(tokens);
    if (options_.policy.invariant) {
        compute_invariant_losses(group_, rows, logits, tensors_.losses.rows(tokens), stream);
    } else {
        compute_losses(group_, rows, logits, summaries_.rows({0, group_.size() * tokens.size()}),
                       tensors_.losses.rows(tokens), stream);
    }
    if (tensors_.d_losses && logits.element_count() > 0) {
        vocabulary_kernels(stream).logit_gradients(rows, logits, tensors_.d_losses.rows(tokens),
                                                   d_logits_of(tokens), stream);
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

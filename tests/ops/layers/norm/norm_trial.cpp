#include "ops/layers/norm/norm_trial.hpp"

#include <utility>

#include <fmt/format.h>

#include <weft/copy.hpp>

#include "reference/norm_reference.hpp"
#include "support/catch.hpp"
#include "support/environment.hpp"

namespace weft::test {
namespace {

constexpr float norm_epsilon = 0.01F;  // Large enough to show.
constexpr std::int64_t layer_inputs = 8;

Range own_part(std::int64_t total) {
    return Partition::balanced(total, world().size()).range(world().rank());
}

/// All ranks' rows, of which there are `total`.
Matrix gathered(const Matrix& own, std::int64_t total) {
    Matrix all(total, own.width());
    Stream host = Device::cpu().make_stream();
    world().all_gather(host_view(own.values().data(), own.shape()),
                       host_view(all.values().data(), all.shape()), host);
    host.synchronize();
    return all;
}

Verdict is_same_on_all_ranks(const TensorView& view, Stream& stream) {
    const Matrix own = download(view, stream);
    return matches(own, gathered(own, own.height() * world().size()).rows({0, own.height()}), exact);
}

/// Gives a layer's parameter its part of `whole`, and returns that whole.
Matrix assign_shard(const Layer& layer, const char* name, Matrix whole, Stream& stream) {
    const Parameter& parameter = layer.parameter(name);
    const std::vector<Range>& ranges = parameter.shard.ranges;
    assign(parameter.value, ranges.size() == 1 ? whole : whole.block(ranges[0], ranges[1]), stream);
    return whole;
}

}  // namespace

NormTrial::NormTrial(const NormCase& norm_case, Stream& stream)
    : case_(norm_case),
      stream_(stream),
      own_(case_.sequence_parallel ? own_part(case_.rows) : Range{0, case_.rows}),
      norm_(world(), {.features = case_.columns,
                      .kind = case_.kind,
                      .epsilon = norm_epsilon,
                      .dtype = case_.dtype,
                      .bias = has_bias(),
                      .parameters = {.allocate = false},
                      .zero_centered = case_.zero_centered}) {
    const Layout layout = world().rank() % 2 == 0 ? case_.layout : Layout();
    const DType parameter_type = case_.f32_parameters ? DType::f32 : case_.dtype;
    for (GuardedTensor* vector : {&weight_, &bias_, &d_weight_, &d_bias_}) {
        *vector = GuardedTensor({case_.columns}, parameter_type, stream, layout);
    }
    norm_.bind("weight", weight_, d_weight_);
    if (has_bias()) {
        norm_.bind("bias", bias_, d_bias_);
    }
    const auto make = [&](bool is_f32, std::initializer_list<GuardedTensor*> matrices) {
        for (GuardedTensor* matrix : matrices) {
            *matrix = GuardedTensor({own_.size(), case_.columns}, is_f32 ? DType::f32 : case_.dtype, stream,
                                    layout);
        }
    };
    make(false, {&normed_, &d_normed_});
    make(case_.f32_residual, {&residual_});
    make(case_.f32_sum, {&sum_, &d_residual_, &d_sum_});
    if (case_.f32_sum) {
        make(false, {&d_x_});
    }

    Shape x_shape{case_.source == NormSource::terms ? case_.rows : own_.size(), case_.columns};
    const std::int64_t split_features = layer_inputs * world().size();
    const ParameterOptions parameters{.dtype = parameter_type, .gradients = false};
    if (case_.source == NormSource::row) {
        x_shape = {case_.rows, layer_inputs};
        row_.emplace(world(), LinearOptions{.in_features = split_features,
                                            .out_features = case_.columns,
                                            .dtype = case_.dtype,
                                            .bias = has_bias(),
                                            .parameters = parameters});
    } else if (case_.source == NormSource::mlp) {
        x_shape = {own_.size(), layer_inputs};
        mlp_.emplace(world(), MlpOptions{.in_features = layer_inputs,
                                         .hidden_features = split_features,
                                         .out_features = case_.columns,
                                         .activation = Activation::relu,
                                         .dtype = case_.dtype,
                                         .down_bias = has_bias(),
                                         .parameters = parameters});
    }
    x_ =
        GuardedTensor(x_shape, case_.f32_source && !row_ && !mlp_ ? DType::f32 : case_.dtype, stream, layout);
}

const GuardedTensor& NormTrial::sum() const {
    return case_.in_place && case_.residual && residual_.dtype() == sum_.dtype() ? residual_ : sum_;
}

const GuardedTensor& NormTrial::normed() const {
    const bool may_be_x =
        case_.source == NormSource::x || (case_.source == NormSource::terms && !case_.sequence_parallel);
    return case_.in_place && may_be_x && x_.dtype() == case_.dtype ? x_ : normed_;
}

/// Returns what the source gives. Wherever a GEMM or a collective may round, small integers keep it exact.
Matrix NormTrial::refill_source(std::uint64_t seed) {
    const auto [rows, columns] = std::pair(case_.rows, case_.columns);
    if (case_.source == NormSource::x) {
        Matrix x = random_matrix(rows, columns, x_.dtype(), seed);
        values_.x = x.rows(own_);
        return x;
    }
    if (case_.source == NormSource::terms) {
        // The small all-reduce rounds its total before it joins an f32 sum.
        const bool sums_in_f32 =
            case_.f32_source || case_.overlap == Overlap::ring ||
            (case_.overlap == Overlap::peer && (case_.sequence_parallel || !case_.f32_sum));
        Matrix total(rows, columns);
        for (int rank = 0; rank < world().size(); ++rank) {
            const Matrix term = sums_in_f32 ? random_matrix(rows, columns, x_.dtype(), seed + rank)
                                            : random_integers(rows, columns, -9, 9, seed + rank);
            total = std::move(total) + term;
            if (rank == world().rank()) {
                values_.x = term;
            }
        }
        return total;
    }
    const std::int64_t split = layer_inputs * world().size();
    Matrix inner = random_integers(rows, row_ ? split : layer_inputs, -1, 1, seed);
    values_.x = row_ ? inner.columns(own_part(split)) : inner.rows(own_);
    const Layer& layer = row_ ? static_cast<const Layer&>(*row_) : *mlp_;
    const auto parameter = [&](const char* name, std::int64_t height, std::int64_t width) {
        return assign_shard(layer, name, random_integers(height, width, -1, 1, ++seed), stream_);
    };
    if (mlp_) {
        inner = activated(Activation::relu,
                          matmul(inner, parameter("up.weight", split, layer_inputs).transposed()));
    }
    const Matrix y = matmul(inner, parameter(row_ ? "weight" : "down.weight", columns, split).transposed());
    return has_bias() ? y + parameter(row_ ? "bias" : "down.bias", 1, columns) : y;
}

void NormTrial::refill(std::uint64_t seed) {
    seed *= 1000;
    const auto random = [&](std::int64_t height, DType dtype) {
        return random_matrix(height, case_.columns, dtype, ++seed);
    };
    values_.sum = refill_source(seed + 100);
    assign(x_, values_.x, stream_);
    if (case_.residual) {
        // Off centre, so that the two kinds differ.
        const Matrix residual =
            rounded(random(case_.rows, residual_.dtype()) + Matrix(1, case_.columns, 1), residual_.dtype());
        assign(residual_, residual.rows(own_), stream_);
        values_.sum = values_.sum + residual;
    }
    values_.weight = random(1, weight_.dtype());
    values_.bias = has_bias() ? random(1, weight_.dtype()) : Matrix(1, case_.columns);
    values_.old_gradient = random(1, weight_.dtype());
    values_.d_normed = random(case_.rows, case_.dtype);
    values_.d_residual = random(case_.rows, d_residual_.dtype());
    assign(weight_, values_.weight, stream_);
    assign(bias_, values_.bias, stream_);
    assign(d_weight_, values_.old_gradient, stream_);
    assign(d_bias_, values_.old_gradient, stream_);
    assign(d_normed_, values_.d_normed.rows(own_), stream_);
    assign(d_residual_, values_.d_residual.rows(own_), stream_);
}

Saved NormTrial::forward() {
    const TensorView residual = case_.residual ? residual_ : TensorView();
    const PartialSums partial_sums = case_.f32_source ? PartialSums::f32 : PartialSums::same;
    if (row_ || mlp_) {
        const ForwardOptions options{.total_tokens = case_.rows,
                                     .sequence_parallel = case_.sequence_parallel,
                                     .overlap = case_.overlap,
                                     .residual = residual,
                                     .norm = norm_.into(normed()),
                                     .policy = {.tune = false, .path = case_.path},
                                     .partial_sums = partial_sums};
        return (row_ ? row_->forward(x_, sum(), stream_, options)
                     : mlp_->forward(x_, sum(), stream_, options))
            .take_norm();
    }
    const NormForwardOptions options{.sequence_parallel = case_.sequence_parallel,
                                     .overlap = case_.overlap,
                                     .residual = residual,
                                     .sum = sum(),
                                     .partial_sums = partial_sums};
    return case_.source == NormSource::x ? norm_.forward(x_, normed(), stream_, options)
                                         : norm_.reduce_and_forward(x_, normed(), stream_, options);
}

void NormTrial::step() {
    norm_.backward(
        forward(), d_normed_, d_sum(), d_x(), stream_,
        {.accumulate = case_.accumulate, .residual_gradient = case_.residual ? d_residual_ : TensorView()});
}

void NormTrial::check() const {
    INFO(fmt::format(
        "source {}, {} x {} {}, kind {}, f32 parameters {}, residual {}, sequence parallel {}, "
        "overlap {}, accumulate {}, in place {}, {}",
        static_cast<int>(case_.source), case_.rows, case_.columns, to_string(case_.dtype),
        static_cast<int>(case_.kind), case_.f32_parameters, case_.residual, case_.sequence_parallel,
        static_cast<int>(case_.overlap), case_.accumulate, case_.in_place, to_string(case_.layout)));
    CAPTURE(case_.zero_centered, case_.f32_sum, case_.f32_residual, case_.f32_source);
    const Tolerance once = tolerance(case_.dtype).at_scale(1);
    const Tolerance of_sum = tolerance(sum().dtype()).at_scale(1);
    CHECK(matches(sum(), values_.sum.rows(own_), of_sum, stream_));
    if (&normed() != &x_) {
        CHECK(matches(x_, values_.x, exact, stream_));
    }

    // The rest is of the sum as it was rounded.
    const Matrix own_sum = download(sum(), stream_);
    const NormReference reference(case_.sequence_parallel ? gathered(own_sum, case_.rows) : own_sum,
                                  values_.weight + Matrix(1, case_.columns, case_.zero_centered ? 1 : 0),
                                  case_.kind == NormKind::layer, norm_epsilon);
    CHECK(matches(normed(), (reference.normed() + values_.bias).rows(own_), once, stream_));
    const Tensor alone(normed().shape(), case_.dtype, stream_);
    norm_forward(world(), sum(),
                 {.kind = case_.kind,
                  .epsilon = norm_epsilon,
                  .weight = weight_,
                  .bias = has_bias() ? TensorView(bias_) : TensorView(),
                  .zero_centered = case_.zero_centered},
                 alone, stream_);
    CHECK(matches(normed(), download(alone, stream_), exact, stream_));
    const Matrix through = reference.input_gradient(values_.d_normed);
    CHECK(matches(d_sum(), (case_.residual ? through + values_.d_residual : through).rows(own_), of_sum,
                  stream_));
    if (case_.f32_sum) {
        CHECK(matches(d_x(), rounded(download(d_sum(), stream_), case_.dtype), exact, stream_));
    }

    const auto check_gradient = [&](const GuardedTensor& gradient, const Matrix& expected) {
        CHECK(matches(gradient, case_.accumulate ? expected + values_.old_gradient : expected,
                      tolerance(gradient.dtype()).at_scale(1), stream_));
        CHECK(is_same_on_all_ranks(gradient, stream_));
    };
    check_gradient(d_weight_, reference.weight_gradient(values_.d_normed));
    if (has_bias()) {
        check_gradient(d_bias_, column_sums(values_.d_normed));
    }
    if (!case_.sequence_parallel) {
        CHECK(is_same_on_all_ranks(sum(), stream_));
        CHECK(is_same_on_all_ranks(normed(), stream_));
        CHECK(is_same_on_all_ranks(d_sum(), stream_));
    }
}

void check_norm(const NormCase& norm_case) {
    Stream stream = device().make_stream();
    NormTrial trial(norm_case, stream);
    trial.refill(1);
    trial.step();
    trial.check();
}

}  // namespace weft::test

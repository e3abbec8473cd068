#include "train.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include <weft/copy.hpp>
#include <weft/error.hpp>
#include <weft/fill.hpp>
#include <weft/objects.hpp>

#include "files/training_state.hpp"
#include "kernels/finite.hpp"
#include "model/model.hpp"

namespace llama {
namespace {

using weft::DType;
using weft::Tensor;
using weft::TensorView;

class Trainer {
public:
    /// Neighbouring ranks, whose links are the fastest, share one copy of the model. With 4 ranks and 2
    /// copies, the tensor groups are {0, 1} and {2, 3}, and the data groups {0, 2} and {1, 3}.
    Trainer(const weft::Group& world, const Config& config, DType dtype, const TrainOptions& options)
        : options_(options),
          world_(world),
          tensor_group_(world.split(world.rank() / (world.size() / options.data_parallel))),
          data_group_(world.split(tensor_group_.rank())),
          stream_(world.device().make_stream()),
          model_(tensor_group_, config, dtype, options.sequence, stream_),
          state_{.weights = make_buffer(DType::f32),
                 .first_moments = make_buffer(DType::f32),
                 .second_moments = make_buffer(DType::f32),
                 .rounded_weights = dtype == DType::f32 ? Tensor() : make_buffer(dtype)},
          gradients_(make_buffer(DType::f32)) {}

    /// Loads the weights, or all the state of an earlier run. Returns the number of steps that are done.
    std::int64_t load(const Config& config) {
        std::int64_t step = 0;
        if (options_.resume_file.empty()) {
            model_.load(world_, config, state_.weights, stream_);
        } else {
            step = load_training_state(world_, saved_tensors(), options_.resume_file, stream_);
        }
        const TensorView& working = state_.rounded_weights ? state_.rounded_weights : state_.weights;
        weft::copy(state_.weights, working, stream_);
        model_.bind(working, gradients_);
        return step;
    }

    /// The next step's gradient would show a bad update, but the last has no next.
    void check_update(std::int64_t step) {
        if (const std::string name = find_non_finite(world_, saved_tensors(), stream_); !name.empty()) {
            throw weft::Error("after step " + std::to_string(step) + ", '" + name +
                              "' is not finite: is --learning-rate too high?");
        }
    }

    /// One copy of the model supplies the tensors, but all ranks learn how the save went.
    void save(std::int64_t step) {
        const auto tensors = data_group_.rank() == 0 ? saved_tensors() : std::vector<weft::ShardedTensor>();
        save_training_state(world_, tensors, step, options_.save_file, stream_);
    }

    StepResult run_step(std::int64_t step, const std::vector<std::int64_t>& text) {
        const weft::Range sequences =
            weft::Partition::balanced(options_.batch, data_group_.size()).range(data_group_.rank());
        const std::int64_t tokens = sequences.size() * options_.sequence;
        const std::int64_t first = ((step - 1) * options_.batch + sequences.begin) * options_.sequence;
        const Tensor ids = upload(text, {first, first + tokens + 1});
        const Tensor losses({tokens}, DType::f32, stream_);

        accumulate_gradients(ids.rows({0, tokens}), ids.rows({1, tokens + 1}), losses);
        // Each copy has the gradient of its own tokens' share of the mean loss.
        data_group_.all_reduce(gradients_, gradients_, stream_);
        // originals() has a replicated parameter on only one rank of a copy.
        const Tensor squared_norm = sum_of_squares(gradients_.rows(model_.layout().originals()), stream_);
        tensor_group_.all_reduce(squared_norm, squared_norm, stream_);
        adamw_step(state_, gradients_, squared_norm, step, stream_, options_.optimizer);

        const double own_loss = total_of(weft::to_vector<double>(losses, stream_));
        return {.step = step,
                .loss = total_of(weft::all_gather_objects(data_group_, own_loss)) * share_of_a_token(),
                .gradient_norm = std::sqrt(weft::to_vector<double>(squared_norm, stream_).front())};
    }

private:
    static double total_of(const std::vector<double>& values) {
        return std::accumulate(values.begin(), values.end(), 0.0);
    }

    Tensor make_buffer(DType dtype) { return model_.layout().make_buffer(dtype, stream_); }
    double share_of_a_token() const { return 1 / static_cast<double>(options_.batch * options_.sequence); }

    std::vector<weft::ShardedTensor> saved_tensors() const {
        std::vector<weft::ShardedTensor> tensors = model_.layout().tensors_in(state_.weights);
        for (const auto& moments : {model_.layout().tensors_in(state_.first_moments, "first_moment."),
                                    model_.layout().tensors_in(state_.second_moments, "second_moment.")}) {
            tensors.insert(tensors.end(), moments.begin(), moments.end());
        }
        return tensors;
    }

    Tensor upload(const std::vector<std::int64_t>& text, weft::Range places) {
        std::vector<std::int64_t> ids;
        for (std::int64_t place = places.begin; place < places.end; ++place) {
            ids.push_back(text[static_cast<std::size_t>(place) % text.size()]);
        }
        Tensor uploaded({places.size()}, DType::i64, stream_);
        weft::copy_from_host(weft::host_view(ids.data(), uploaded.shape()), uploaded, stream_);
        return uploaded;
    }

    /// Leaves in gradients_ what these tokens add to the gradient of the batch's mean loss.
    void accumulate_gradients(const TensorView& ids, const TensorView& targets, const TensorView& losses) {
        const Tensor d_loss({1}, DType::f32, stream_);
        weft::fill(d_loss, share_of_a_token(), stream_);
        if (ids.size(0) == 0) {  // Then no backward overwrites the last step's gradients.
            weft::fill(gradients_, 0, stream_);
        }
        const std::int64_t at_once = std::min(options_.micro_batch, options_.batch) * options_.sequence;
        for (std::int64_t begin = 0; begin < ids.size(0); begin += at_once) {
            const weft::Range part{begin, std::min(begin + at_once, ids.size(0))};
            Activations saved = model_.forward({.ids = ids.rows(part), .length = options_.sequence}, stream_);
            model_.backward(saved, targets.rows(part), d_loss, losses.rows(part), begin > 0, stream_);
        }
    }

    TrainOptions options_;
    weft::Group world_;
    weft::Group tensor_group_;
    weft::Group data_group_;
    weft::Stream stream_;
    Model model_;
    AdamWState state_;
    Tensor gradients_;
};

/// A run that began with tied tables goes on so, even if the folder also stores a head that differs.
Config config_to_train(Config config, const TrainOptions& options) {
    if (!options.resume_file.empty() && config.checkpoint.config()["tie_word_embeddings"].boolean(false)) {
        config.is_tied =
            config.is_tied || !weft::SafetensorsReader(options.resume_file).contains("lm_head.weight");
    }
    return config;
}

}  // namespace

std::optional<double> train(const weft::Group& world, const Config& config, DType dtype,
                            const std::vector<std::int64_t>& text, const TrainOptions& options,
                            const std::function<void(const StepResult&)>& report) {
    Trainer trainer(world, config_to_train(config, options), dtype, options);
    std::int64_t step = trainer.load(config);
    if (step > options.last_step) {
        throw weft::InvalidArgument(options.resume_file + " is at step " + std::to_string(step) +
                                    ", past the last one, " + std::to_string(options.last_step));
    }
    std::vector<std::chrono::duration<double>> times;
    while (step < options.last_step) {
        const auto start = std::chrono::steady_clock::now();
        const StepResult result = trainer.run_step(++step, text);
        times.emplace_back(std::chrono::steady_clock::now() - start);
        report(result);
        if (!std::isfinite(result.loss) || !std::isfinite(result.gradient_norm)) {
            throw weft::Error("the loss or the gradient of step " + std::to_string(step) + " is not finite");
        }
    }
    trainer.check_update(step);
    if (!options.save_file.empty()) {
        trainer.save(step);
    }
    if (times.size() < 2) {
        return std::nullopt;
    }
    std::sort(times.begin() + 1, times.end());
    return times[(times.size() + 1) / 2].count();
}

}  // namespace llama

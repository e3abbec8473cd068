// A step's inputs, their positions and its results all stay on the device, so the host only has to launch it.

#include <algorithm>
#include <chrono>

#include <weft/copy.hpp>
#include <weft/fill.hpp>
#include <weft/sampling.hpp>

#include "decode.hpp"
#include "kernels/device.cuh"
#include "kernels/finite.hpp"
#include "model/model.hpp"

namespace llama {
namespace {

using std::int64_t;
using weft::DType;
using weft::Stream;
using weft::Tensor;
using weft::TensorView;

Tensor upload(const Ids& values, Stream& stream) {
    Tensor tensor({std::ssize(values)}, DType::i64, stream);
    weft::copy_from_host(weft::host_view(values.data(), tensor.shape()), tensor, stream);
    return tensor;
}

/// Copies each sequence's logits to its position in `record`, which is f32 [sequences, capacity, ids].
void record_logits(const TensorView& logits, const int64_t* positions, const TensorView& record,
                   Stream& stream) {
    const Tensor wide(logits.shape(), DType::f32, stream);
    weft::copy(logits, wide, stream);
    const float* from = data_of<float>(wide);
    float* to = data_of<float>(record);
    const int64_t capacity = record.size(1);
    const int64_t width = record.size(2);
    // It queues the lambda for each item: on a GPU, as a kernel.
    for_each(wide.element_count(), stream, [=] ON_ANY_DEVICE(int64_t item) {
        to[(item / width * capacity + positions[item / width]) * width + item % width] = from[item];
    });
}

/// Moves each sequence on by one position, and puts its chosen token there in `text`.
void advance(int64_t* chosen, int64_t* positions, const TensorView& text, int64_t* failed, Stream& stream) {
    int64_t* ids = data_of<int64_t>(text);
    const int64_t stride = text.size(1);
    for_each(text.size(0), stream, [=] ON_ANY_DEVICE(int64_t sequence) {
        if (chosen[sequence] < 0) {  // What sample() gives for logits that are no distribution.
            chosen[sequence] = 0;
            *failed = 1;
        }
        ids[sequence * stride + ++positions[sequence]] = chosen[sequence];
    });
}

class Decoder {
public:
    Decoder(const weft::Group& group, const Config& config, DType dtype, const std::vector<Ids>& prompts,
            const DecodeOptions& options)
        : group_(group),
          prompts_(prompts),
          options_(options),
          sequences_(std::ssize(prompts)),
          capacity_(longest_of(prompts) + options.tokens - 1),  // The last token is never an input.
          stream_(group.device().make_stream()),
          model_(group, config, dtype, capacity_, stream_),
          weights_(model_.layout().make_buffer(dtype, stream_)),
          cache_(model_.make_cache(sequences_, stream_)),
          logits_({sequences_, model_.vocabulary().size(group.rank())}, dtype, stream_),
          chosen_({sequences_}, DType::i64, stream_),
          text_({sequences_, capacity_ + 1}, DType::i64, stream_),
          failed_(upload({0}, stream_)) {
        model_.load(group, config, weights_, stream_);
        Ids positions;
        Ids seeds;
        for (const Ids& prompt : prompts) {
            positions.push_back(std::ssize(prompt) - 1);
            seeds.push_back(static_cast<int64_t>(static_cast<std::uint64_t>(options.seed) + seeds.size()));
        }
        positions_ = upload(positions, stream_);
        seeds_ = upload(seeds, stream_);
        weft::fill(text_, 0, stream_);
        if (!options.logits_file.empty()) {
            record_ = Tensor({sequences_, capacity_, logits_.size(1)}, DType::f32, stream_);
        }
    }

    Stream& stream() { return stream_; }

    /// Fills the cache from each prompt in turn, and chooses the first new tokens.
    void read_prompts() {
        for (int64_t sequence = 0; sequence < sequences_; ++sequence) {
            const weft::Range own{sequence, sequence + 1};
            const Tensor ids = upload(prompts_[sequence], stream_);
            const int64_t length = ids.size(0);
            const Activations activations =
                model_.forward({.ids = ids, .length = length, .cache = cache_.slice(2, own)}, stream_);
            model_.logits(activations.result().rows({length - 1, length}), logits_.rows(own), stream_);
            if (record_ && length > 1) {
                const Tensor earlier({length - 1, logits_.size(1)}, logits_.dtype(), stream_);
                model_.logits(activations.result().rows({0, length - 1}), earlier, stream_);
                flag_non_finite(earlier, failed_, stream_);
                weft::copy(earlier, recorded(sequence, length - 1), stream_);
            }
        }
        choose();
    }

    /// Queues the same work each time.
    void step() {
        const Activations activations =
            model_.forward({.ids = chosen_, .length = 1, .cache = cache_, .positions = positions_}, stream_);
        model_.logits(activations.result(), logits_, stream_);
        choose();
    }

    /// Waits. Each prompt's first `count` new tokens, or fewer if they hold an end.
    std::vector<Ids> continuations(int64_t count) {
        const Ids text = weft::to_vector<int64_t>(text_, stream_);
        std::vector<Ids> found;
        for (const Ids& prompt : prompts_) {
            const auto first = text.begin() + std::ssize(found) * text_.size(1) + std::ssize(prompt);
            const auto last = std::find_if(first, first + count - 1, [&](int64_t id) { return is_end(id); });
            found.emplace_back(first, last + 1);
        }
        return found;
    }

    bool have_all_ended(int64_t count) {
        return !options_.end_ids.empty() &&
               std::ranges::all_of(continuations(count), [&](const Ids& ids) { return is_end(ids.back()); });
    }

    void check_logits() {
        group_.all_reduce(failed_, failed_, stream_, {.op = weft::ReduceOp::max});
        if (weft::to_vector<int64_t>(failed_, stream_).front() != 0) {
            throw weft::Error("the logits are not finite: the model's activations overflow");
        }
    }

    void save_logits(const std::vector<Ids>& added, int64_t vocabulary_size) {
        std::vector<weft::ShardedTensor> tensors;
        for (int64_t sequence = 0; sequence < sequences_; ++sequence) {
            const int64_t rows = std::ssize(prompts_[sequence]) + std::ssize(added[sequence]) - 1;
            tensors.push_back(
                {sequences_ == 1 ? "logits" : "logits." + std::to_string(sequence), recorded(sequence, rows),
                 weft::Shard::along({rows, vocabulary_size}, 1, model_.vocabulary().range(group_.rank()))});
        }
        weft::save_sharded(group_, tensors, options_.logits_file, stream_);
    }

private:
    bool is_end(int64_t id) const { return std::ranges::count(options_.end_ids, id) > 0; }

    TensorView recorded(int64_t sequence, int64_t rows) const {
        const TensorView all = record_.reshaped({sequences_ * capacity_, record_.size(2)});
        return all.rows({sequence * capacity_, sequence * capacity_ + rows});
    }

    void choose() {
        if (options_.samples) {
            weft::sample(group_, model_.vocabulary(), logits_, seeds_, chosen_, stream_,
                         {.temperature = static_cast<float>(options_.temperature),
                          .top_k = options_.top_k,
                          .top_p = static_cast<float>(options_.top_p)});
        } else {
            weft::argmax(group_, model_.vocabulary(), logits_, chosen_, stream_);
        }
        flag_non_finite(logits_, failed_, stream_);
        if (record_) {
            record_logits(logits_, data_of<int64_t>(positions_), record_, stream_);
        }
        advance(data_of<int64_t>(chosen_), data_of<int64_t>(positions_), text_, data_of<int64_t>(failed_),
                stream_);
    }

    weft::Group group_;
    const std::vector<Ids>& prompts_;
    const DecodeOptions& options_;
    int64_t sequences_;
    int64_t capacity_;
    Stream stream_;
    Model model_;
    Tensor weights_;
    Tensor cache_;
    Tensor logits_;     // [sequences, this rank's ids]
    Tensor chosen_;     // [sequences]: the next step's input.
    Tensor text_;       // [sequences, capacity + 1]: the new tokens, each at its position.
    Tensor failed_;     // One flag.
    Tensor positions_;  // [sequences]: those of the newest tokens.
    Tensor seeds_;      // [sequences]
    Tensor record_;     // Absent unless the logits are wanted.
};

}  // namespace

std::optional<double> decode(const weft::Group& group, const Config& config, DType dtype,
                             const std::vector<Ids>& prompts, const DecodeOptions& options,
                             const std::function<void(const Ids&)>& report) {
    constexpr int64_t look_every = 16;  // Steps between two looks for the end, each of which waits.
    Decoder decoder(group, config, dtype, prompts, options);
    decoder.read_prompts();
    int64_t count = 1;  // The new tokens of each sequence. read_prompts() has chosen the first.
    // One ordinary step lets Weft choose its plans and grow its staging before the capture.
    if (count < options.tokens) {
        decoder.step();
        ++count;
    }
    std::optional<double> seconds;
    if (count < options.tokens && !decoder.have_all_ended(count)) {
        decoder.stream().synchronize();
        const std::function<void()> step = replayable(decoder.stream(), [&] { decoder.step(); });
        const auto start = std::chrono::steady_clock::now();
        const int64_t warm_up = count;
        do {
            step();
        } while (++count < options.tokens && (count % look_every != 0 || !decoder.have_all_ended(count)));
        decoder.stream().synchronize();
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        seconds = elapsed.count() / static_cast<double>(count - warm_up);
    }

    decoder.check_logits();
    const std::vector<Ids> added = decoder.continuations(count);
    std::ranges::for_each(added, report);
    if (!options.logits_file.empty()) {
        decoder.save_logits(added, config.vocabulary_size);
    }
    return seconds;
}

}  // namespace llama

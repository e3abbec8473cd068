// weft-llama: a Llama-family model on Weft. docs/llama.md describes it. Only this file uses the tools' own
// helpers, for the command line, the checks of its output and the exit status.

#include <algorithm>
#include <cstdio>
#include <limits>
#include <set>

#include <fmt/ranges.h>

#include <weft/error.hpp>
#include <weft/objects.hpp>

#include "common/output_file.hpp"
#include "common/tool.hpp"
#include "decode.hpp"
#include "files/ids.hpp"
#include "train.hpp"

namespace llama {
namespace {

using weft::tools::Flags;

struct Request {
    bool trains = false;
    std::string model{};
    std::string ids_file{};
    weft::DType dtype = weft::DType::bf16;
    std::string weights = "same";
    bool stops_at_end = false;
    DecodeOptions decoding{};
    TrainOptions training{};
};

const std::set<std::string> sampling_flags{"--temperature", "--top-k", "--top-p", "--seed"};
const std::set<std::string> other_decoding_flags{"--tokens", "--logits", "--stop-at-end", "--weights"};

void declare(Flags& flags, Request& request) {
    TrainOptions& training = request.training;
    flags.choice("command", request.trains, weft::tools::Choices<bool>{{"decode", false}, {"train", true}},
                 "What to do");
    flags.text("model", request.model, "FOLDER", "A Hugging Face model folder");
    flags.text("ids", request.ids_file, "FILE",
               "Token ids between spaces or commas: the prompts, or the text to train on");
    flags.choice("--dtype", request.dtype, weft::tools::named({weft::DType::bf16, weft::DType::f32}),
                 "The type to compute in (default: bf16)");
    flags.integer("--tokens", request.decoding.tokens, "decode: how many to add (default: 32)", 1);
    flags.text("--logits", request.decoding.logits_file, "FILE",
               "decode: also write the logits, as safetensors");
    flags.toggle("--stop-at-end", request.stops_at_end, "decode: stop at the model's end token");
    flags.positive("--temperature", request.decoding.temperature, "decode: sample (default: greedy, or 1)");
    flags.integer("--top-k", request.decoding.top_k, "decode: sample from this many likeliest ids (0: all)");
    flags.positive("--top-p", request.decoding.top_p, "decode: sample from this much probability");
    flags.integer("--seed", request.decoding.seed, "decode: sample with this seed (default: 0)");
    flags.text("--weights", request.weights, "FORMAT",
               "decode: quantise on loading, to fp8-tensor, fp8-channel, fp8-block, int4 or mxfp4");
    flags.integer("--data-parallel", training.data_parallel, "train: copies of the model (default: 1)", 1);
    flags.integer("--steps", training.last_step, "train: the step to stop after (default: 20)");
    flags.integer("--batch", training.batch, "train: sequences in a step (default: 8)", 1);
    flags.integer("--micro-batch", training.micro_batch, "train: sequences at once in each copy (default: 2)",
                  1);
    flags.integer("--sequence", training.sequence, "train: tokens in a sequence (default: 64)", 1);
    flags.positive("--learning-rate", training.optimizer.learning_rate, "train: AdamW's (default: 1e-4)");
    flags.positive("--clip", training.optimizer.largest_norm,
                   "train: the gradient's largest norm (default: 1)");
    flags.text("--resume", training.resume_file, "FILE", "train: go on from what --save wrote");
    flags.text("--save", training.save_file, "FILE", "train: write the weights and the optimiser's state");
}

void validate(const Flags& flags, Request& request) {
    for (const std::string& flag : flags.given()) {
        const bool is_shared = !flag.starts_with("--") || flag == "--dtype" || flag == "--device";
        const bool is_for_decoding = sampling_flags.contains(flag) || other_decoding_flags.contains(flag);
        request.decoding.samples = request.decoding.samples || sampling_flags.contains(flag);
        if (!is_shared && is_for_decoding == request.trains) {
            throw weft::InvalidArgument(
                fmt::format("{} does not apply to {}", flag, request.trains ? "train" : "decode"));
        }
        if ((flag == "--logits" && request.decoding.logits_file.empty()) ||
            (flag == "--save" && request.training.save_file.empty()) ||
            (flag == "--resume" && request.training.resume_file.empty())) {
            throw weft::InvalidArgument(flag + " needs the name of a file, but is empty");
        }
    }
    if (request.decoding.top_p > 1) {
        throw weft::InvalidArgument("--top-p is a probability, and so at most 1");
    }
    if (request.decoding.temperature > std::numeric_limits<float>::max()) {
        throw weft::InvalidArgument("--temperature is outside the range of f32");
    }
    constexpr std::int64_t most = std::numeric_limits<std::int32_t>::max();
    const TrainOptions& training = request.training;
    if (request.decoding.tokens > most || training.last_step > most ||
        training.batch > most / training.sequence) {
        throw weft::InvalidArgument(
            fmt::format("--tokens, --steps, and --batch times --sequence are at most {}", most));
    }
}

/// --save may name the file of --resume, which a later state then replaces.
void guard_output(const Request& request, const weft::Checkpoint& checkpoint) {
    using namespace weft::tools;
    const std::string flag = request.trains ? "--save" : "--logits";
    const std::string& output = request.trains ? request.training.save_file : request.decoding.logits_file;
    if (output.empty()) {
        return;
    }
    require_writable(flag, output);
    refuse_replacing(flag, output, request.ids_file);
    for (const std::filesystem::path& file : files_of_model(request.model, checkpoint)) {
        refuse_replacing(flag, output, file);
    }
    if (const std::string& earlier = request.training.resume_file;
        !earlier.empty() && !is_same_file(earlier, output)) {
        for (const std::filesystem::path& file : files_behind(earlier, weft::SafetensorsReader(earlier))) {
            refuse_replacing(flag, output, file);
        }
    }
}

/// Rank 0 alone reads the file, which may therefore be a pipe.
std::vector<Ids> read_ids(const weft::tools::Job& job, const std::string& path, const Config& config) {
    const std::string text = job.is_root() ? read_text(path) : "";
    job.rendezvous();
    return parse_ids(weft::all_gather_bytes(job.world(), text).front(), path, config.vocabulary_size);
}

/// Collective, so that all ranks stop if the line is lost.
void print_line(const weft::tools::Job& job, const std::string& line) {
    if (job.is_root()) {
        std::puts(line.c_str());
        weft::tools::flush_standard_output();
    }
    job.rendezvous();
}

void print_speed(const weft::tools::Job& job, std::int64_t tokens_in_a_step, std::optional<double> seconds) {
    if (job.is_root() && seconds) {
        fmt::print(stderr, "Speed: {:.1f} tokens a second, {:.3f} ms a step\n",
                   static_cast<double>(tokens_in_a_step) / *seconds, *seconds * 1e3);
    }
}

void run_training(const weft::tools::Job& job, const Request& request, const Config& config,
                  const std::vector<Ids>& lists) {
    if (lists.size() > 1) {
        throw weft::FileError(request.ids_file +
                              ": it holds several lists, but one sequence of ids is needed");
    }
    const TrainOptions& options = request.training;
    check_length(config, options.sequence);
    const auto report = [&](const StepResult& result) {
        print_line(job, fmt::format("step {} loss {:.6f} gradient-norm {:.6f}", result.step, result.loss,
                                    result.gradient_norm));
    };
    print_speed(job, options.batch * options.sequence,
                train(job.world(), config, request.dtype, lists.front(), options, report));
}

void run_decoding(const weft::tools::Job& job, const Request& request, Config config,
                  const std::vector<Ids>& prompts) {
    DecodeOptions options = request.decoding;
    check_length(config, longest_of(prompts) + options.tokens - 1);
    if (request.stops_at_end) {
        options.end_ids = end_ids(config);
    }
    if (request.weights != "same") {
        config.format_to_load = weft::weight_format(request.weights);
        if (config.is_quantized) {
            throw weft::InvalidArgument("--weights does not apply to a model that is quantised already");
        }
    }
    std::vector<std::string> ignored = ignored_generation_settings(config);
    if (options.samples) {
        std::erase(ignored, "do_sample");
    }
    if (job.is_root() && !ignored.empty()) {
        fmt::print(stderr, "Note: decode {}does not use the model's generation settings: {}\n",
                   options.samples ? "" : "is greedy, and ", fmt::join(ignored, ", "));
    }
    const auto report = [&](const Ids& added) { print_line(job, fmt::to_string(fmt::join(added, " "))); };
    print_speed(job, std::ssize(prompts),
                decode(job.world(), config, request.dtype, prompts, options, report));
}

int run(const weft::tools::Job& job, const Request& request) {
    if (job.world().size() % request.training.data_parallel != 0) {
        throw weft::InvalidArgument(fmt::format("--data-parallel is {}, but must divide the {} ranks",
                                                request.training.data_parallel, job.world().size()));
    }
    const Config config = read_config(request.model, request.trains);
    if (job.is_root()) {
        guard_output(request, config.checkpoint);
    }
    const std::vector<Ids> lists = read_ids(job, request.ids_file, config);
    if (request.trains) {
        run_training(job, request, config, lists);
    } else {
        run_decoding(job, request, config, lists);
    }
    return weft::tools::exit_success;
}

}  // namespace
}  // namespace llama

int main(int argc, char** argv) {
    llama::Request request;
    return weft::tools::run_tool(
        argc, argv,
        {.name = "weft-llama",
         .description = "Decodes with a Llama-family model, or trains it",
         .declare = [&](weft::tools::Flags& flags) { llama::declare(flags, request); },
         .validate = [&](const weft::tools::Flags& flags) { llama::validate(flags, request); },
         .run = [&](const weft::tools::Job& job) { return llama::run(job, request); }});
}

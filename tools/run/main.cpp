// weft-run: one operator on tensors from a file. docs/tools.md is its manual.

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <set>

#include <fmt/ranges.h>

#include "common/output_file.hpp"
#include "run/operators.hpp"

namespace weft::tools {
namespace {

struct Operator {
    std::string name{};
    void (*run)(const Run&) = nullptr;
    std::set<std::string> flags{};  // Besides those that all operators take.
};

Choices<Operator> operators() {
    const std::set<std::string> linear{"--sequence-parallel", "--overlap", "--multiple-of", "--invariant"};
    std::set<std::string> row = linear;
    row.insert("--partial-sums");
    std::set<std::string> mlp = row;
    mlp.insert({"--recompute", "--model", "--layer", "--weight-only"});
    std::set<std::string> moe = mlp;
    mlp.insert("--activation");
    moe.insert("--split");

    Choices<Operator> choices;
    for (const Operator& entry :
         {Operator{"column", run_column, linear}, Operator{"row", run_row, row},
          Operator{"mlp", run_mlp, mlp}, Operator{"moe", run_moe, moe},
          Operator{"domino", run_domino, {"--activation", "--multiple-of", "--micro-batches"}},
          Operator{"tiled", run_tiled, {}},
          Operator{"kmeans", run_kmeans, {"--iterations", "--clusters", "--seed"}},
          Operator{"sinkhorn", run_sinkhorn, {"--iterations", "--epsilon"}}}) {
        choices.emplace_back(entry.name, entry);
    }
    return choices;
}

void declare(Flags& flags, Operator& chosen, Request& request) {
    flags.choice("OP", chosen, operators(), "The operator");
    flags.text("--in", request.in, "FILE", "The inputs: whole tensors, with weights as [out, in]");
    flags.text("--out", request.out, "FILE", "Where rank 0 writes the results");
    flags.choice("--dtype", request.dtype, compute_types(), "The working type (default: that of x)");
    flags.choice("--sequence-parallel", request.sequence_parallel, on_or_off(),
                 "Whether ranks split the first axis of x (default: on)");
    flags.choice("--overlap", request.overlap, overlaps(),
                 "How communication hides behind GEMMs (default: auto)");
    flags.choice("--partial-sums", request.partial_sums,
                 Choices<PartialSums>{{"same", PartialSums::same}, {"f32", PartialSums::f32}},
                 "row, mlp, moe: the type in which ranks exchange partial sums (default: same)");
    flags.choice("--invariant", request.invariant, on_or_off(),
                 "column, row, mlp, moe: the same bits of y at any batch size and rank count (default: off)");
    flags.integer("--multiple-of", request.multiple_of, "Shards are whole multiples of this (default: 1)", 1);
    flags.choice("--activation", request.activation, activations(),
                 "mlp, domino: the activation (default: gelu-tanh)");
    flags.choice("--recompute", request.recompute, Choices<int>{{"0", 0}, {"1", 1}, {"2", 2}},
                 "mlp, moe: how much backward recomputes (default: 0)");
    flags.choice("--split", request.split, expert_splits(),
                 "moe: how ranks divide the weights (default: experts)");
    flags.integer("--micro-batches", request.micro_batches, "domino: the parts of the batch (default: 2)", 1);
    flags.text("--model", request.model, "FOLDER",
               "mlp, moe: a Hugging Face model that gives weights and activation");
    flags.integer("--layer", request.layer, "mlp, moe: the model's layer, counted from 0");
    flags.choice("--weight-only", request.weight_only, on_or_off(),
                 "With an FP8 --model: whether activations stay in the working type (default: off)");
    flags.integer("--iterations", request.iterations, "kmeans (default: 10) and sinkhorn (default: 3)");
    flags.integer("--clusters", request.clusters, "kmeans: how many, unless the file has centers", 1);
    flags.integer("--seed", request.seed, "kmeans: picks the rows that centres start from (default: 0)");
    flags.positive("--epsilon", request.epsilon, "sinkhorn: the temperature (default: 0.5)");
    request.trace.declare(flags);
}

void validate(const Flags& flags, const Operator& chosen, const Request& request) {
    const std::set<std::string> for_all{"OP", "--in", "--out", "--dtype", "--device", "--trace"};
    for (const std::string& flag : flags.given()) {
        require(for_all.contains(flag) || chosen.flags.contains(flag), "{} does not apply to {}", flag,
                chosen.name);
    }
    require(!request.in.empty(), "--in is required");
    require(!request.out.empty(), "--out is required");
    request.refuse_overwriting("--in", request.in);
    request.trace.refuse_overwriting("--out", request.out);
    require(!request.model || request.layer, "--model needs --layer");
    require(request.model || !request.layer, "--layer needs --model");
    require(request.model || std::ranges::count(flags.given(), "--weight-only") == 0,
            "--weight-only needs --model");
    require(!request.model || !request.activation,
            "--activation does not apply with --model, which gives it");
}

int run(const Job& job, const Operator& chosen, const Request& request) {
    Stream stream = job.device().make_stream();
    Inputs inputs(request.in);
    if (job.is_root()) {
        require_writable("--out", request.out);
        for (const std::filesystem::path& file : files_behind(request.in, inputs.file())) {
            request.refuse_overwriting("--in", file);
        }
    }
    job.rendezvous();

    Outputs outputs;
    std::optional<Trace> timeline = request.trace.start(job);
    chosen.run({request, job, stream, inputs, outputs});
    stream.synchronize();
    job.rendezvous();  // No file appears unless all ranks have succeeded.
    request.trace.finish(std::move(timeline), job);

    if (job.is_root()) {
        outputs.write(request.out, stream);
        if (const std::vector<std::string> unread = inputs.unread(); !unread.empty()) {
            fmt::print(stderr, "Note: {} does not use these tensors: {}\n", chosen.name,
                       fmt::join(unread, ", "));
        }
    }
    return exit_success;
}

}  // namespace

}  // namespace weft::tools

int main(int argc, char** argv) {
    using namespace weft::tools;
    Operator chosen;
    Request request;
    return run_tool(argc, argv,
                    {.name = "weft-run",
                     .description = "Runs one tensor-parallel operator on tensors from a safetensors file.",
                     .declare = [&](Flags& flags) { declare(flags, chosen, request); },
                     .validate = [&](const Flags& flags) { validate(flags, chosen, request); },
                     .run = [&](const Job& job) { return run(job, chosen, request); }});
}

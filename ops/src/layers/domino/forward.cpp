#include <utility>

#include <weft/trace_scope.hpp>

#include "gemm/validate.hpp"
#include "layers/common/weight_formats.hpp"
#include "layers/domino/schedule.hpp"
#include "layers/linear/column_problems.hpp"
#include "layers/mlp/mlp_parts.hpp"

namespace weft::detail {
namespace {

/// `y` is the caller's for the last block, and otherwise absent.
Activations make_activations(StackCall& call, const Block& block, std::size_t index, const TensorView& x,
                             const TensorView& y, bool inference) {
    Activations data{.x = x,
                     .normalized = block.before.forward ? call.tensor("normalized", block.in) : x,
                     .hidden = call.tensor("hidden", weight_shape(block.row())[1]),
                     .y = y ? y : call.tensor("y", block.out, index % 2)};
    if (!block.activation) {
        for (const LinearTensors& column : block.columns()) {
            data.projections.push_back(
                call.tensor("projection", column.weight.size(0), data.projections.size()));
        }
    } else if (!inference) {
        data.projections = {call.tensor("projection", std::ssize(block.columns()) * data.hidden.size(-1))};
    }
    data.sum = block.after.forward ? call.tensor("sum", block.out) : data.y;
    data.branch = block.after.forward ? call.tensor("branch", block.out) : TensorView();
    return data;
}

class BlockForward final : public BlockPass {
public:
    BlockForward(StackCall& call, const Block& block, Activations data)
        : block_(block),
          data_(std::move(data)),
          columns_(block.columns(), block.dtype, call.stream),
          row_({&block.row(), 1}, block.dtype, call.stream),
          wide_(call.wide_partial_sums(block.out)) {
        if (block.residual != Residual::none) {
            residual_ = block.residual == Residual::input ? data_.x : data_.normalized;
        }
        // As in the layers, a residual stays out of a collective that may round at each hop. The pass that
        // then adds it also adds the bias. Otherwise the bias joins the first rank's partial sum.
        adds_late_ = residual_ && !block.after.forward && !call.is_alone();
        const TensorView bias = !adds_late_ && call.group.rank() == 0 ? block.row().bias : TensorView();
        const TensorView residual = call.is_alone() && !block.after.forward ? residual_ : TensorView();

        for (const MicroBatch& batch : call.micro_batches) {
            std::vector<PreparedGemm>& gemms = column_gemms_.emplace_back();
            for (const GemmProblem& problem : column_problems(batch, call.policy)) {
                gemms.emplace_back(problem, call.stream);
            }
            const LinearEpilogue epilogue{.bias = bias, .residual = batch.matrix(residual)};
            row_gemms_.emplace_back(GemmProblem{.a = batch.matrix(data_.hidden),
                                                .b = row_[0].transposed(),
                                                .d = Output{batch.matrix(partials()), epilogue},
                                                .policy = call.policy},
                                    call.stream);
        }
    }

    void cast(Stream& stream) override {
        columns_.cast(stream);
        row_.cast(stream);
    }

    TensorView produce(const MicroBatch& batch, Stream& stream) override {
        const auto index = static_cast<std::size_t>(batch.index);
        if (block_.before.forward) {
            block_.before.forward(batch.part_of({.inputs = {data_.x}, .output = data_.normalized}), stream);
        }
        for (PreparedGemm& gemm : column_gemms_[index]) {
            gemm.run(stream);
        }
        if (block_.middle.forward) {
            block_.middle.forward(batch.part_of({.inputs = data_.projections, .output = data_.hidden}),
                                  stream);
        }
        row_gemms_[index].run(stream);
        return batch.matrix(partials());
    }

    void consume(const MicroBatch& batch, Stream& stream) override {
        if (wide_ && !adds_late_) {
            batch.add({wide_}, data_.sum, stream);
        }
        if (block_.after.forward) {
            block_.after.forward(batch.part_of({.inputs = {data_.sum}, .output = data_.branch}), stream);
            batch.add({data_.branch, residual_}, data_.y, stream);
        } else if (adds_late_) {
            batch.add({partials(), block_.row().bias, residual_}, data_.y, stream);
        }
    }

private:
    /// What the ranks sum.
    const TensorView& partials() const { return wide_ ? wide_ : data_.sum; }

    std::vector<GemmProblem> column_problems(const MicroBatch& batch, const GemmPolicy& policy) const {
        const TensorView x = batch.matrix(data_.normalized);
        const std::vector<TensorView> ys = batch.matrices(data_.projections);
        if (block_.activation) {
            const PreActivations kept(*block_.activation, ys.empty() ? TensorView() : ys.front());
            return {expansion_problem(x, tensors_of(*block_.layers.front(), *block_.activation), columns_,
                                      kept, batch.matrix(data_.hidden), policy)};
        }
        ColumnProblems both = column_forward_problems(x, block_.columns(), columns_, ys, {.policy = policy});
        std::vector<GemmProblem> problems{std::move(both.split), std::move(both.replicated)};
        std::erase_if(problems, [](const GemmProblem& problem) { return problem.d.empty(); });
        return problems;
    }

    const Block& block_;
    Activations data_;
    WorkingWeights columns_;
    WorkingWeights row_;
    TensorView wide_;
    TensorView residual_;
    bool adds_late_ = false;
    std::vector<std::vector<PreparedGemm>> column_gemms_;  // Both by micro-batch.
    std::vector<PreparedGemm> row_gemms_;
};

void check_differentiable(const Check& check, const Stack& stack) {
    for (std::size_t index = 0; index < stack.blocks.size(); ++index) {
        const Block& block = stack.blocks[index];
        for (const DominoStage* stage : {&block.before, &block.middle, &block.after}) {
            check.that(stage->backward || !stage->forward,
                       "a stage of block {} has no backward, so the stack can only run for inference", index);
        }
    }
}

}  // namespace

Saved stack_forward(const Stack& stack, const TensorView& x, const TensorView& y, Stream& stream,
                    const DominoForwardOptions& options) {
    const TraceScope scope(domino_kind.forward, stream);
    const Check check = check_call(domino_kind.forward, stack.group(), stream);
    const auto describe = [&](Comparison& comparison) {
        comparison.option("inference", options.inference);
        comparison.add_options(Overlap::automatic, options.partial_sums, options.policy);
        describe_stack(comparison, Pass::forward, stack);
        comparison.same_values("x", x, all_tokens_advice);
    };
    const Tokens tokens = validate_call(domino_kind.forward, stack.group(), stream, describe, [&] {
        Tokens found = Tokens::of_whole(check, stack.group(), {Spread::replicated}, "x", x);
        check.dtype("x", x, stack.blocks.front().dtype);
        validate_policy(check, options.policy);
        check.that(
            !options.policy.invariant,
            "policy.invariant is set, but Domino's all-reduces have no fixed order: call its layers in turn");
        Operands operands(check, "x", x);
        operands.input("x", x, found.whole_shape(stack.blocks.front().in));
        operands.output("y", y, found.whole_shape(stack.blocks.back().out));
        if (!options.inference) {
            check_differentiable(check, stack);
        }
        for (const Block& block : stack.blocks) {
            for (LayerState* layer : block.layers) {
                layer->join_forward(x, stream);
            }
            check_parameters(operands, Pass::forward, block);
        }
        return found;
    });

    StackCall call(check, stack, x, options.policy, options.partial_sums, /*keeps_all=*/!options.inference,
                   stream);
    SavedStack kept;
    BlockPasses passes;
    for (const Block& block : stack.blocks) {
        const std::size_t index = passes.size();
        kept.blocks.push_back(make_activations(call, block, index, index == 0 ? x : kept.blocks.back().y,
                                               &block == &stack.blocks.back() ? y : TensorView(),
                                               options.inference));
        passes.push_back(std::make_unique<BlockForward>(call, block, kept.blocks.back()));
    }
    run_schedule(stack, call, passes);

    kept.storage = call.release_storage();
    Saved saved =
        save(domino_kind, tokens, x,
             {.inference = options.inference, .policy = options.policy, .partial_sums = options.partial_sums},
             std::move(kept));
    if (saved) {
        saved.state()->layer = stack.identity;
    }
    return saved;
}

}  // namespace weft::detail

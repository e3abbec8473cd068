#include <array>
#include <utility>

#include <weft/copy.hpp>
#include <weft/fill.hpp>

#include "gemm/engine.hpp"
#include "gemm/problem_views.hpp"
#include "sum.hpp"

namespace weft::detail {

namespace {

/// A tensor as the BLAS needs it: itself if it is `usable`, else a contiguous copy.
class Staged {
public:
    Staged(const TensorView& view, bool usable, Stream& stream) : view_(view) {
        if (view && !usable) {
            copy_ = Tensor(view.shape(), view.dtype(), stream);
            copy(view, copy_, stream);
            view_ = copy_;
        }
    }

    const TensorView& view() const { return view_; }

private:
    Tensor copy_;
    TensorView view_;
};

/// cuBLASLt may ask of a scale the alignment that it asks of the matrices.
Staged staged_scale(const TensorView& scale, Stream& stream) {
    return {scale, pointer_alignment(scale) >= 16, stream};
}

/// Multiplies the k tiles of one output tile into `d`, the first with the addend and the bias. Returns false,
/// with `d` unchanged, if the BLAS refuses that first call.
bool multiply(Engine& engine, const GemmTask& task, TileIndex at, const TensorView& d,
              const TensorView& addend, const TensorView& bias, Stream& stream) {
    const Staged a_scale = staged_scale(task.a_scale, stream);
    const Staged b_scale = staged_scale(task.a_scale ? task.b_scales[at.column] : TensorView(), stream);
    for (std::size_t l = 0; l < task.b.size(); ++l) {
        const TensorView& a_tile = task.a[at.row][l];
        const TensorView& b_tile = task.b[l][at.column];
        const Staged a(a_tile, blas_layout(a_tile).has_value(), stream);
        const Staged b(b_tile, blas_layout(b_tile).has_value(), stream);
        const bool first = l == 0;
        if (!engine.matmul({a.view(), b.view(), d, first ? addend : d, first ? bias : TensorView(),
                            task.policy, task.is_rehearsal, a_scale.view(), b_scale.view()},
                           stream)) {
            Check("gemm", stream.device())
                .that<DeviceError>(first && (addend || bias || d.dtype() != DType::f32),
                                   "the BLAS has no kernel for {} times {} into {}", a_tile, b_tile, d);
            return false;
        }
    }
    return true;
}

void run_linear_tile(Engine& engine, const GemmTask& task, TileIndex at, Stream& stream) {
    const TensorView& d = task.d[at.row][at.column];
    const auto& epilogue = std::get<LinearEpilogue>(task.epilogues[at.row][at.column]);
    const TensorView old_d = task.accumulate ? d : TensorView();
    const bool has_product = task.k() > 0;

    // The BLAS does it all if it can without rounding a partial sum.
    const TensorView& addend = old_d ? old_d : epilogue.residual;
    const TensorView& bias = epilogue.bias;
    if (has_product && is_row_major(d) && (task.b.size() == 1 || d.dtype() == DType::f32) &&
        !(old_d && epilogue.residual) && (!addend || (addend.dtype() == d.dtype() && is_row_major(addend))) &&
        (!bias || bias.dtype() == d.dtype())) {
        const Staged packed_bias(bias, bias.is_contiguous() && pointer_alignment(bias) >= 16, stream);
        if (multiply(engine, task, at, d, addend, packed_bias.view(), stream)) {
            return;
        }
    }

    const Tensor product = has_product ? Tensor(d.shape(), DType::f32, stream) : Tensor();
    if (has_product) {
        multiply(engine, task, at, product, {}, {}, stream);
    }
    sum_in_order(std::array<TensorView, 4>{product, bias.broadcast_to(d.shape()), epilogue.residual, old_d},
                 d, stream);
}

void run_linear(Engine& engine, const GemmTask& task, Stream& stream) {
    // Sums first: they bring the operand into the cache for the product.
    for (const ColumnSum& job : task.column_sums) {
        column_sums(job.matrix, job.sums, job.accumulate, stream);
    }
    for_each_tile(task.d,
                  [&](TileIndex at, const TensorView&) { run_linear_tile(engine, task, at, stream); });
}

/// Runs the products that an activation epilogue of `task` starts from.
void run_products(Engine& engine, const GemmTask& task, GemmProblem products, Stream& stream) {
    products.a = task.a;
    products.policy = task.policy;
    GemmTask linear(std::move(products));
    linear.is_rehearsal = task.is_rehearsal;
    run_linear(engine, linear, stream);
}

void run_activation(Engine& engine, const GemmTask& task, const ActivationEpilogue& epilogue,
                    Stream& stream) {
    const TensorView& d = task.d[0][0];
    const TensorView& z = epilogue.pre_activation ? epilogue.pre_activation : d;
    GemmProblem products{.b = task.b, .d = {{z}}, .epilogues = {{LinearEpilogue{.bias = epilogue.bias}}}};

    const bool gated = is_gated(epilogue.activation);
    const Tensor unsaved_gate =
        gated && !epilogue.gate_pre_activation ? Tensor(d.shape(), d.dtype(), stream) : Tensor();
    const TensorView& gate = unsaved_gate ? unsaved_gate : epilogue.gate_pre_activation;
    if (gated) {
        products.b[0].push_back(epilogue.gate_b);
        products.d[0].push_back(gate);
        products.epilogues[0].emplace_back(LinearEpilogue{.bias = epilogue.gate_bias});
    }
    run_products(engine, task, std::move(products), stream);
    activate(epilogue.activation, z, gate, d, stream);
}

void run_gradient(Engine& engine, const GemmTask& task, const ActivationGradientEpilogue& epilogue,
                  Stream& stream) {
    const TensorView& d = task.d[0][0];
    if (d.element_count() == 0) {
        for (const TensorView& sums : {epilogue.bias_gradient, epilogue.gate_bias_gradient}) {
            if (sums) {
                column_sums(d, sums, epilogue.accumulate_bias_gradients, stream);
            }
        }
        return;
    }
    const Tensor apart =
        same_view(d, epilogue.pre_activation) ? Tensor(d.shape(), d.dtype(), stream) : Tensor();
    const TensorView& product = apart ? apart : d;
    run_products(engine, task, {.b = task.b, .d = {{product}}}, stream);
    engine.activation_gradient(product, epilogue, d, stream);
}

void run_unfused(Engine& engine, const GemmTask& task, Stream& stream) {
    if (const auto* forward = task.epilogue<ActivationEpilogue>()) {
        run_activation(engine, task, *forward, stream);
    } else if (const auto* backward = task.epilogue<ActivationGradientEpilogue>()) {
        run_gradient(engine, task, *backward, stream);
    } else {
        run_linear(engine, task, stream);
    }
}

}  // namespace

const GemmPlan unfused_plan{"unfused", run_unfused};

void column_sums(const TensorView& matrix, const TensorView& sums, bool accumulate, Stream& stream) {
    if (matrix.element_count() > 0) {
        Engine::of(stream.device()).column_sums({matrix, sums, accumulate}, stream);
    } else if (!accumulate) {
        fill(sums, 0, stream);
    }
}

void activate(Activation activation, const TensorView& z, const TensorView& gate, const TensorView& output,
              Stream& stream) {
    if (output.element_count() > 0) {
        Engine::of(stream.device()).activate(activation, z, gate, output, stream);
    }
}

}  // namespace weft::detail

// One GEMM with an epilogue, against the bare GEMM.

#include <cmath>
#include <utility>

#include <fmt/core.h>

#include <weft/error.hpp>

#include "fp8_variant.hpp"
#include "mlp_presets.hpp"
#include "suite.hpp"
#include "workload.hpp"

namespace weft::bench {
namespace {

enum class Kind : std::uint8_t {
    plain,
    bias,
    residual,
    accumulate,
    row_sums,
    activation,
    activation_saved,
    gradient
};

struct NamedKind {
    std::string name;
    Kind kind;
    OperandLayout usual_layout;
};

/// In the order of Kind.
const std::vector<NamedKind>& kinds() {
    using enum OperandLayout;
    static const std::vector<NamedKind> all{{"plain", Kind::plain, forward},
                                            {"bias", Kind::bias, forward},
                                            {"residual", Kind::residual, dx},
                                            {"accumulate", Kind::accumulate, dw},
                                            {"row-sums", Kind::row_sums, dw},
                                            {"activation", Kind::activation, forward},
                                            {"activation-saved", Kind::activation_saved, forward},
                                            {"gradient", Kind::gradient, dx}};
    return all;
}

struct GemmShape {
    std::string name{};
    std::int64_t m = 0;
    std::int64_t n = 0;
    std::int64_t k = 0;
    Kind kind = Kind::plain;
    OperandLayout layout = OperandLayout::forward;
    Activation activation = Activation::gelu_tanh;
    bool bias = false;  ///< Of an activation; or for a gradient, its bias gradient.

    bool activates() const { return kind == Kind::activation || kind == Kind::activation_saved; }
    /// The columns of the product, with gate and up merged.
    std::int64_t merged_n() const { return activates() && is_gated(activation) ? 2 * n : n; }

    Description description() const {
        Description fields{{"m", m},
                           {"n", n},
                           {"k", k},
                           {"layout", std::string(to_string(layout))},
                           {"epilogue", kinds()[static_cast<std::size_t>(kind)].name}};
        if (activates() || kind == Kind::gradient) {
            fields.insert(fields.end(), {{"activation", std::string(to_string(activation))}, {"bias", bias}});
        }
        return fields;
    }
};

/// The epilogue of a shape: its tensors, and what all outputs must hold.
class EpilogueSetup {
public:
    /// `b` is [k, merged_n], with the gate's columns last.
    EpilogueSetup(const GemmShape& shape, const TensorView& a, const TensorView& b, TensorStore& store,
                  Stream& stream)
        : shape_(shape),
          store_(store),
          stream_(stream),
          // A bias gradient needs every row of its columns.
          rows_(shape.kind == Kind::gradient && shape.bias ? Sample::all(shape.m) : Sample::of(shape.m)),
          columns_(Sample::of(shape.n, rows_.count > 64 ? 12 : 64)),
          allowed_(test::tolerance(a.dtype(), 3)),
          d_(store.empty({shape.m, shape.n}, shape.kind == Kind::accumulate ? DType::f32 : a.dtype())) {
        if (shape.activates()) {
            set_up_activation(a, b);
        } else if (shape.kind == Kind::gradient) {
            set_up_gradient(product(a, b));
        } else {
            set_up_linear(a, product(a, b));
        }
    }

    const TensorView& d() const { return d_; }
    const Expectations& expectations() const { return expectations_; }

    GemmOptions options(const TensorView& b, const GemmPolicy& policy) const {
        GemmOptions result{
            .epilogue = epilogue_, .accumulate = shape_.kind == Kind::accumulate, .policy = policy};
        if (shape_.merged_n() > shape_.n) {
            std::get<ActivationEpilogue>(result.epilogue).gate_b = b.columns({shape_.n, 2 * shape_.n});
        }
        return result;
    }

private:
    Matrix product(const TensorView& a, const TensorView& b) const {
        return sampled_product(a, b, rows_, columns_, stream_);
    }
    /// Makes a random [m, n] or [n] tensor, and returns its sampled entries.
    Matrix input(TensorView& view, const Shape& shape) {
        view = store_.random(shape);
        return test::download(shape.axes() == 1 ? columns_.along(0, view) : crossing(view, rows_, columns_),
                              stream_);
    }
    void expect(const std::string& name, const TensorView& matrix, Matrix values) {
        expectations_.push_back(
            {name, matrix, crossing(matrix, rows_, columns_), std::move(values), allowed_});
    }
    TensorView output(const std::string& name, Matrix values) {
        const TensorView matrix = store_.random(d_.shape());
        expect(name, matrix, std::move(values));
        return matrix;
    }
    TensorView sums(const std::string& name, std::int64_t size, const Sample& sample, const Matrix& terms) {
        const TensorView vector = store_.random({size});
        expectations_.push_back({name, vector, sample.along(0, vector), column_sums(terms), allowed_});
        return vector;
    }

    void set_up_linear(const TensorView& a, Matrix p) {
        auto& epilogue = epilogue_.emplace<LinearEpilogue>();
        if (shape_.kind == Kind::bias) {
            p = std::move(p) + input(epilogue.bias, {shape_.n});
        } else if (shape_.kind == Kind::residual) {
            p = std::move(p) + input(epilogue.residual, d_.shape());
        } else if (shape_.kind == Kind::row_sums) {
            epilogue.a_row_sums =
                sums("a_row_sums", shape_.m, rows_, test::download(rows_.along(0, a), stream_).transposed());
        }
        if (shape_.kind == Kind::accumulate) {
            expect("d", d_, std::move(p) + Matrix(1, columns_.count, 1));
            expectations_.back().initial = 1;
        } else {
            expect("d", d_, std::move(p));
        }
    }

    void set_up_activation(const TensorView& a, const TensorView& b) {
        ActivationEpilogue epilogue{shape_.activation};
        const auto branch = [&](const char* name, std::int64_t first_column, TensorView& bias,
                                TensorView& saved) {
            Matrix z = product(a, b.columns({first_column, first_column + shape_.n}));
            if (shape_.bias) {
                z = std::move(z) + input(bias, {shape_.n});
            }
            if (shape_.kind == Kind::activation_saved) {
                saved = output(name, z);
            }
            return z;
        };
        const Matrix z = branch("z", 0, epilogue.bias, epilogue.pre_activation);
        if (is_gated(shape_.activation)) {
            const Matrix g = branch("g", shape_.n, epilogue.gate_bias, epilogue.gate_pre_activation);
            expect("d", d_, multiplied(activated(shape_.activation, g), z));
        } else {
            expect("d", d_, activated(shape_.activation, z));
        }
        epilogue_ = epilogue;
    }

    // Not in place, since repeated steps would wear the values of z and g down to zero.
    void set_up_gradient(const Matrix& p) {
        ActivationGradientEpilogue epilogue{shape_.activation};
        const Matrix z = input(epilogue.pre_activation, d_.shape());
        Matrix dz = multiplied(slope(shape_.activation, z), p);
        if (is_gated(shape_.activation)) {
            const Matrix g = input(epilogue.gate_pre_activation, d_.shape());
            const Matrix dg = multiplied(multiplied(slope(shape_.activation, g), z), p);
            dz = multiplied(activated(shape_.activation, g), p);
            epilogue.gate_gradient = output("gate_gradient", dg);
            if (shape_.bias) {
                epilogue.gate_bias_gradient = sums("gate_bias_gradient", shape_.n, columns_, dg);
            }
        }
        if (shape_.bias) {
            epilogue.bias_gradient = sums("bias_gradient", shape_.n, columns_, dz);
        }
        expect("d", d_, std::move(dz));
        epilogue_ = epilogue;
    }

    const GemmShape& shape_;
    TensorStore& store_;
    Stream& stream_;
    Sample rows_;
    Sample columns_;
    test::Tolerance allowed_;
    TensorView d_;
    Epilogue epilogue_;
    Expectations expectations_;
};

Outcome time_gemm(const GemmShape& shape, const Session& session) {
    const DType dtype = session.settings.dtype;
    Stream& stream = session.stream;
    TensorStore store(dtype, stream, 1);
    TensorStore unrelated(dtype, stream, 2);
    const std::int64_t weights = shape.k * shape.merged_n();
    const Rotation rotation = shape.layout == OperandLayout::dw
                                  ? Rotation()
                                  : Rotation::plan(shape.m, weights * size_of(dtype), session);

    const TensorView a = store.matrix(shape.m, shape.k, shape.layout == OperandLayout::dw);
    std::vector<TensorView> bs;
    while (std::ssize(bs) < rotation.copies) {
        bs.push_back((bs.empty() ? store : unrelated)
                         .matrix(shape.k, shape.merged_n(), shape.layout == OperandLayout::forward,
                                 weight_deviation(shape.k)));
    }
    const EpilogueSetup setup(shape, a, bs.back(), store, stream);
    const Range up{0, shape.n};

    Contest contest{shape.name, shape.description(),
                    2 * static_cast<double>(shape.m) * static_cast<double>(weights), rotation.steps};
    add_library_variants(contest, session, all_forced_paths, [&](const GemmPolicy& policy) {
        const auto step = [&, policy](std::size_t copy) {
            gemm(a, bs[copy].columns(up), setup.d(), stream, setup.options(bs[copy], policy));
        };
        const auto plan = [&, policy] {
            return describe_gemm(a, bs[0].columns(up), setup.d(), stream, setup.options(bs[0], policy));
        };
        return Variant{.step = rotation.over(step), .expectations = setup.expectations(), .plan = plan};
    });

    const TensorView bare_d = unrelated.empty({shape.m, shape.merged_n()}, dtype);
    const Step bare = rotation.over(
        [&](std::size_t copy) { session.platform.bare_gemm(a, bs[copy], bare_d, /*accumulate=*/false); });
    const bool on_gpu = session.job.device().kind() == DeviceKind::cuda;
    contest.variants.insert(
        contest.variants.begin() + 1,
        bare_variant(on_gpu ? "cublas" : "blas", bare, {expect_product("d", a, bs.back(), bare_d, stream)}));
    if (shape.kind == Kind::plain && shape.layout == OperandLayout::forward && session.wants("fp8")) {
        contest.variants.push_back(fp8_variant(a, bs, rotation, unrelated, stream));
    }
    contest.unrelated_bytes = unrelated.bytes();
    return hold(contest, session);
}

std::vector<GemmShape> gemms_of(const MlpShape& mlp) {
    using enum OperandLayout;
    const auto [tokens, width, hidden] = std::tuple(mlp.tokens, mlp.width, mlp.hidden);
    const Kind up_kind = mlp.forward_only ? Kind::activation : Kind::activation_saved;
    std::vector<GemmShape> gemms{
        {"up", tokens, hidden, width, up_kind, forward, mlp.activation, mlp.bias},
        {"down", tokens, width, hidden, mlp.bias ? Kind::bias : Kind::plain, forward},
        {"down-dw", width, hidden, tokens, mlp.bias ? Kind::row_sums : Kind::plain, dw},
        {"down-dx", tokens, hidden, width, Kind::gradient, dx, mlp.activation, mlp.bias},
        {"up-dx", tokens, width, mlp.merged_hidden(), Kind::plain, dx},
        {"up-dw", mlp.merged_hidden(), width, tokens, Kind::plain, dw},
    };
    gemms.resize(mlp.forward_only ? 2 : gemms.size());
    for (GemmShape& shape : gemms) {
        shape.name = mlp.name + "/" + shape.name;
    }
    return gemms;
}

GemmShape sized(std::int64_t m, std::int64_t n, std::int64_t k) {
    return {fmt::format("{}x{}x{}", m, n, k), m, n, k};
}

std::vector<Entry> gemm_entries(const Settings& settings) {
    const std::vector<GemmShape> presets{sized(4096, 4096, 4096), sized(8192, 8192, 8192),
                                         sized(16384, 3072, 768), sized(16384, 4096, 1024),
                                         sized(8192, 2048, 4096), sized(8192, 6144, 12288)};
    std::vector<Entry> entries;
    const auto add_with_epilogues = [&](GemmShape shape) {
        shape.activation = settings.activation.value_or(Activation::gelu_tanh);
        shape.bias = settings.bias.value_or(!is_gated(shape.activation));
        for (const NamedKind& epilogue :
             select("--epilogue", settings.epilogues.value_or("plain"), kinds())) {
            shape.kind = epilogue.kind;
            shape.layout = settings.layout.value_or(epilogue.usual_layout);
            entries.emplace_back(std::bind_front(time_gemm, shape));
        }
    };
    if (settings.has_shape()) {
        add_with_epilogues(sized(parse_size("--tokens", settings.tokens),
                                 parse_size("--hidden", settings.hidden),
                                 parse_size("--width", settings.width)));
    } else if (settings.presets.empty()) {
        std::ranges::for_each(presets, add_with_epilogues);
    }

    std::vector<std::string> names = names_of(presets);
    std::ranges::copy(names_of(mlp_presets()), std::back_inserter(names));
    for (const std::string& word : split_list(settings.presets)) {
        const std::size_t index = index_of("--preset", word, names);
        if (index < presets.size()) {
            add_with_epilogues(presets[index]);
            continue;
        }
        if (settings.epilogues || settings.layout) {
            throw InvalidArgument(
                fmt::format("--epilogue and --layout do not apply to {}, whose GEMMs have their own", word));
        }
        for (const GemmShape& shape : gemms_of(mlp_presets()[index - presets.size()].adjusted(settings))) {
            entries.emplace_back(std::bind_front(time_gemm, shape));
        }
    }
    return entries;
}

}  // namespace

Suite gemm_suite() {
    return {.name = "gemm",
            .flags = {"--activation", "--bias", "--epilogue", "--layout"},
            .variants = {"weft", "cublas", "blas", "hopper", "cublaslt-epilogue", "cublaslt-unfused", "fp8"},
            .entries = gemm_entries};
}

}  // namespace weft::bench

#include <utility>

#include <weft/clustering.hpp>

#include "run/operators.hpp"

namespace weft::tools {
namespace {

/// This rank's rows of x.
struct Rows {
    explicit Rows(const Run& run) : whole(run.inputs.matrix_shape("x")) {
        require(whole[1] > 0, "{}: tensor 'x' has shape {}, with no columns", run.request.in,
                to_string(whole));
        const Group& world = run.job.world();
        range = Partition::balanced(whole[0], world.size()).range(world.rank());
        x = run.inputs.read("x", Shard::along(whole, 0, range),
                            run.inputs.working_type("x", run.request.dtype), run.stream);
    }

    /// Joins a result that has a row, or an element, for each row of x.
    void gather(const std::string& name, const TensorView& part, const Run& run) const {
        run.outputs.gather(name, part, Shard::along(part.shape().with(0, whole[0]), 0, range),
                           run.job.world(), run.stream);
    }

    Shape whole;
    Range range;
    Tensor x;
};

/// Absent if the file has none.
Tensor read_initial_centers(const Run& run, const Rows& rows) {
    const Request& request = run.request;
    if (!run.inputs.has("centers")) {
        require(request.clusters.has_value(), "kmeans needs --clusters, or a tensor 'centers' in {}",
                request.in);
        require(request.clusters <= rows.whole[0], "--clusters is {}, but 'x' has only {} rows to start from",
                request.clusters.value_or(0), rows.whole[0]);
        return {};
    }
    const std::int64_t clusters = run.inputs.matrix_shape("centers")[0];
    require(clusters > 0, "{}: tensor 'centers' has no rows", request.in);
    require(request.clusters.value_or(clusters) == clusters, "--clusters is {}, but 'centers' has {} rows",
            request.clusters.value_or(0), clusters);
    require(!request.seed, "--seed does not apply when {} gives the initial 'centers'", request.in);
    return run.inputs.read("centers", Shard::whole({clusters, rows.whole[1]}), rows.x.dtype(), run.stream);
}

}  // namespace

void run_kmeans(const Run& run) {
    const Rows rows(run);
    run.inputs.refuse_strays({"centres", "center", "centre", "centroids"}, "kmeans reads x and centers");
    const Tensor initial = read_initial_centers(run, rows);
    run.inputs.refuse_strays({"x", "centers"}, "kmeans reads x and centers");
    run.job.rendezvous();

    KMeansOptions options{.initial_centers = initial, .seed = run.request.seed.value_or(0)};
    options.iterations = run.request.iterations.value_or(options.iterations);
    const std::int64_t clusters = initial ? initial.size(0) : run.request.clusters.value_or(0);
    Tensor centers({clusters, rows.whole[1]}, rows.x.dtype(), run.stream);
    const Tensor assignments({rows.range.size()}, DType::i64, run.stream);
    const Tensor scores({rows.range.size()}, rows.x.dtype(), run.stream);
    spherical_kmeans(run.job.world(), rows.x, centers, assignments, scores, run.stream, options);

    run.outputs.add("centers", std::move(centers));
    rows.gather("assignments", assignments, run);
    rows.gather("scores", scores, run);
}

void run_sinkhorn(const Run& run) {
    const Rows rows(run);
    run.inputs.refuse_strays({"x"}, "sinkhorn reads only x");
    run.job.rendezvous();

    SinkhornOptions options;
    options.epsilon = run.request.epsilon.value_or(options.epsilon);
    options.iterations = run.request.iterations.value_or(options.iterations);
    const Tensor y(rows.x.shape(), DType::f32, run.stream);
    sinkhorn(run.job.world(), rows.x, y, run.stream, options);
    rows.gather("y", y, run);
}

}  // namespace weft::tools

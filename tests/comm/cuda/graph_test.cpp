// Collectives inside CUDA graphs.

#include "support/cuda/graph.hpp"

#include <thread>

#include <weft/cuda_interop.hpp>

#include "comm/fixtures.hpp"

namespace weft::test {

using namespace std::chrono_literals;

TEST_CASE("Captured collectives replay on new inputs", "[comm][gpu]") {
    const std::int64_t rows = 2 * world().size() + 1;
    const Range mine = Partition::balanced(rows, world().size()).range(world().rank());
    Stream stream = device().make_stream();
    const Tensor input = tensor_of(Values(rows * 3), DType::f32, stream);
    const Tensor part({mine.size(), 3}, DType::f32, stream);
    const Tensor storage({3, rows}, DType::f32, stream);
    const TensorView strided = storage.transposed();
    const auto step = [&] {
        world().reduce_scatter(input.reshaped({rows, 3}), part, stream);
        const Pending dropped = world().all_gather_async(part, strided, stream);
    };

    step();  // Not waited for, so that the watchdog has events to query during the capture.
    const Graph graph(stream, [&] {
        step();
        std::this_thread::sleep_for(50ms);
    });
    for (int replay = 1; replay <= 3; ++replay) {
        write(input, pattern(replay, rows * 3), stream);
        graph.replay();
        CHECK(sum_over(world(), replay, stream) == replay * world().size());
        Values expected = pattern(replay, rows * 3);
        for (double& value : expected) {
            value *= world().size();
        }
        CHECK(read(strided, stream) == expected);
    }
}

TEST_CASE("Captured calls on two groups replay in the order of the calls", "[comm][order][gpu]") {
    WEFT_SKIP_UNLESS(world().size() == 2, "needs exactly two ranks");
    const Group second = world().split(0);
    Stream stream = device().make_stream();
    const Tensor value = tensor_of({1}, DType::f64, stream);
    const auto step = [&] {
        const Pending first_sum = world().all_reduce_async(value, value, stream);
        const Pending second_sum = second.all_reduce_async(value, value, stream);
    };
    step();
    const Graph graph(stream, step);
    graph.replay();
    step();
    CHECK(read(value, stream) == Values{64});
}

TEST_CASE("A skipped replay times out, and the Context may go before the graph", "[comm][deadline][gpu]") {
    WEFT_SKIP_UNLESS(world().size() > 1, "needs two ranks");
    auto job = std::make_unique<Context>(spare_options(DeviceKind::cuda));
    Stream stream = job->device().make_stream();
    const Tensor tensor = tensor_of({1}, DType::f64, stream);
    sum_over(job->world(), 1, stream);
    const Graph graph(stream, [&] { job->world().all_reduce(tensor, tensor, stream); });
    graph.replay();
    CHECK(read(tensor, stream) == Values(1, world().size()));
    barrier();
    set_timeout(*job, 300ms);

    check_times_out_without_last_rank("all_reduce", [&] {
        graph.replay();
        stream.synchronize();
    });
    job.reset();
    CHECK((stream.device().status() != nullptr || world().rank() == world().size() - 1));
}

}  // namespace weft::test

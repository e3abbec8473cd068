// When calls start and finish, relative to streams and to each other.

#include <weft/fill.hpp>

#include "comm/fixtures.hpp"
#include "support/hold_up.hpp"

namespace weft::test {
namespace {

using namespace std::chrono_literals;

void delay(Stream& stream) {
    hold_up(stream, 30ms);
}

/// Rank 0 comes late with its ones, so a consumer that does not wait sees something else than the sum.
Pending start_late_sum(const TensorView& tensor, Stream& stream) {
    if (world().rank() == 0) {
        delay(stream);
    }
    fill(tensor, 1, stream);
    return world().all_reduce_async(tensor, tensor, stream);
}

}  // namespace

TEST_CASE("A Pending holds back whoever waits for it", "[comm]") {
    Stream stream = device().make_stream();
    Stream other = device().make_stream();
    const Tensor storage = tensor_of(Values(8), DType::f32, stream);
    const TensorView strided = storage.reshaped({4, 2}).columns({0, 1});
    const Values expected(4, world().size());

    SECTION("another stream") {
        Pending pending = start_late_sum(strided, stream);
        pending.wait(other);
        CHECK(read(strided, other) == expected);
    }
    SECTION("the stream that started it, when it is dropped") {
        static_cast<void>(start_late_sum(strided, stream));
        CHECK(read(strided, stream) == expected);
    }
    SECTION("the stream that started it, when it is overwritten") {
        Pending pending = start_late_sum(strided, stream);
        pending = Pending();
        pending.wait(other);
        CHECK(read(strided, stream) == expected);
    }
}

TEST_CASE("An asynchronous call holds back neither the host nor its stream", "[comm]") {
    Stream stream = context().host_device().make_stream();
    const Tensor tensor = tensor_of({1}, DType::f32, stream);
    const Context signals = spare_context(DeviceKind::cpu);
    Stream signal_stream = signals.device().make_stream();

    // Rank 0 joins only after every other rank has run its stream past the call.
    Pending pending;
    if (world().rank() != 0) {
        pending = world().all_reduce_async(tensor, tensor, stream);
        stream.synchronize();
    }
    sum_over(signals.world(), 0, signal_stream);
    if (world().rank() == 0) {
        pending = world().all_reduce_async(tensor, tensor, stream);
    }
    pending.wait(stream);
    CHECK(read(tensor, stream) == Values(1, world().size()));
}

TEST_CASE("Calls run in the host's order, whatever their streams", "[comm]") {
    WEFT_SKIP_UNLESS(world().size() > 1, "needs two ranks");
    for (const Device& each : transport_devices()) {
        Stream first = each.make_stream();
        Stream second = each.make_stream();
        const std::int64_t ranks = world().size();
        const Tensor whole = tensor_of(pattern(world().rank(), 2 * ranks), DType::f32, first);
        const Tensor part = tensor_of(Values(2), DType::f32, first);
        const Tensor gathered = tensor_of(Values(2 * ranks), DType::f32, first);

        delay(world().rank() % 2 == 0 ? first : second);
        Pending scattering = world().reduce_scatter_async(whole, part, first);
        Pending gathering = world().all_gather_async(part, gathered, second);
        gathering.wait(second);
        CHECK(read(gathered, second) == summed_pattern(world().size(), 2 * ranks));
    }
}

TEST_CASE("Many calls may be in flight", "[comm]") {
    constexpr std::int64_t calls = 24;
    Stream stream = device().make_stream();
    const int ranks = world().size();
    const int previous = (world().rank() + ranks - 1) % ranks;
    const Tensor mine = tensor_of(pattern(world().rank(), calls), DType::i32, stream);
    const Tensor received = tensor_of(Values(calls), DType::i32, stream);
    const Tensor broadcast = tensor_of(pattern(world().rank(), calls), DType::i32, stream);

    std::vector<Pending> in_flight;
    for (std::int64_t i = 0; i < calls; ++i) {
        in_flight.push_back(world().send_receive_async(mine.rows({i, i + 1}), (world().rank() + 1) % ranks,
                                                       received.rows({i, i + 1}), previous, stream));
        in_flight.push_back(world().broadcast_async(broadcast.rows({i, i + 1}), ranks - 1, stream));
    }
    in_flight.clear();
    CHECK(read(received, stream) == pattern(previous, calls));
    CHECK(read(broadcast, stream) == pattern(ranks - 1, calls));
}

TEST_CASE("Staging is returned once a call is queued", "[comm]") {
    Stream stream = device().make_stream();
    const Tensor matrix = tensor_of(Values(64, 1), DType::f32, stream);
    const TensorView strided = matrix.reshaped({8, 8}).transposed();
    const std::int64_t before = device().memory_usage().in_use;
    world().all_reduce(strided, strided, stream);
    CHECK(device().memory_usage().in_use == before);
    CHECK(read(matrix, stream) == Values(64, world().size()));
}

TEST_CASE("Any CPU stream can move host memory", "[comm]") {
    Stream stream = Device::cpu().make_stream();
    CHECK(sum_over(world(), 2, stream) == 2 * world().size());
}

}  // namespace weft::test

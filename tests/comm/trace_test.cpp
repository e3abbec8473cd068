#include "comm/fixtures.hpp"
#include "support/hold_up.hpp"
#include "support/trace_file.hpp"

namespace weft::test {
namespace {

void pause(Stream& stream, int milliseconds) {
    hold_up(stream, std::chrono::milliseconds(milliseconds));
}

TEST_CASE("A trace has the device's times, not the host's", "[trace]") {
    Stream first = device().make_stream();
    Stream second = device().make_stream();
    Trace trace(Group::alone(device()));
    {
        const TraceScope outer("outer \"scope\"", first);
        pause(first, 300);  // Long enough for later times to count from a later event.
        const TraceScope inner("inner", first);
        pause(first, 20);
    }
    second.wait(first.record());
    static_cast<void>(TraceScope("after", second));

    const TraceFile file(trace);
    const TracedSpan outer = file.spans("outer \"scope\"").at(0);
    const TracedSpan inner = file.spans("inner").at(0);
    const TracedSpan after = file.spans("after").at(0);
    CHECK(inner.begin_us - outer.begin_us >= 299e3);
    CHECK(inner.end_us - inner.begin_us >= 19e3);
    CHECK(inner.end_us <= outer.end_us + 1e-4);
    CHECK(inner.stream == outer.stream);
    CHECK(after.stream != outer.stream);
    CHECK(after.begin_us >= outer.end_us - 2);
}

TEST_CASE("A trace puts all ranks on one clock", "[trace]") {
    Stream stream = device().make_stream();
    const Tensor value = tensor_of({1}, DType::f32, stream);
    world().all_reduce(value, value, stream);  // Connects the ranks, and is not traced.
    stream.synchronize();
    Trace trace(world());
    pause(stream, world().rank() == world().size() - 1 ? 200 : 0);
    world().all_reduce(value, value, stream);

    const std::vector<TracedSpan> spans = TraceFile(trace).spans("all_reduce");
    REQUIRE(std::ssize(spans) == (world().rank() == 0 ? world().size() : 0));
    for (std::int64_t rank = 0; rank < std::ssize(spans); ++rank) {
        CHECK(spans[rank].rank == rank);
        // None can finish before the last has begun. The slack is for ranks that take turns on a processor.
        CHECK(spans[rank].end_us >= spans.back().begin_us - 50e3);
        CHECK(spans[rank].end_us >= 150e3);
    }
}

TEST_CASE("A trace leaves out what it does not hold whole, and what is past its limit", "[trace]") {
    Stream stream = device().make_stream();
    auto early = std::make_unique<TraceScope>("early", stream);
    Trace trace(Group::alone(device()), {.max_spans = 3});
    early.reset();
    const TraceScope open("open", stream);
    for (int count = 0; count < 5; ++count) {
        const TraceScope scope("step", stream);
    }
    const TraceFile file(trace);
    CHECK(file.spans("early").empty());
    CHECK(file.spans("open").empty());
    CHECK(file.spans("step").size() == 2);
    CHECK(missing_words(file.text(), {"3 later spans left out"}).empty());
}

TEST_CASE("A trace refuses misuse", "[trace]") {
    const Group alone = Group::alone(Device::cpu());
    CHECK_THROWS_NAMING(Trace(alone, {.max_spans = 0}), InvalidArgument, "max_spans");
    Trace trace(alone);
    CHECK_THROWS_NAMING(Trace(alone), InvalidArgument, "already");
    const ScratchFolder folder;
    CHECK_THROWS_NAMING(trace.write(folder / "missing/trace.json"), FileError, "cannot write");
    CHECK_THROWS_NAMING(trace.write(folder / "trace.json"), InvalidArgument, "has been written");

    Trace failing(alone);
    Stream stream = alone.device().make_stream();
    {
        const TraceScope scope("fails", stream);
        stream.enqueue([] { throw DeviceError("broken"); });
    }
    CHECK_THROWS_NAMING(failing.write(folder / "trace.json"), DeviceError, "broken");
    CHECK(folder.names().empty());
}

}  // namespace
}  // namespace weft::test

#include <chrono>
#include <thread>
#include <vector>

#include <weft/copy.hpp>
#include <weft/fill.hpp>

#include "support/cuda/graph.hpp"
#include "support/environment.hpp"
#include "support/hold_up.hpp"

namespace weft::test {
namespace {

constexpr std::int64_t count = 1000;

/// Takes and overwrites whatever memory of this size the pool has free.
void scribble(Stream& stream) {
    std::vector<Tensor> tensors;
    for (int i = 0; i < 8; ++i) {
        fill(tensors.emplace_back(Shape{count}, DType::f32, stream), -1, stream);
    }
}

TEST_CASE("a tensor made in one graph and dropped in another serves every replay", "[runtime][gpu]") {
    Stream stream = device().make_stream();
    const Tensor input({count}, DType::f32, stream);
    const Tensor output({count}, DType::f32, stream);
    Tensor between;
    const Graph first(stream, [&] {
        between = Tensor({count}, DType::f32, stream);
        copy(input, between, stream);
    });
    const Graph second(stream, [&] {
        copy(between, output, stream);
        between = {};
    });
    for (const float value : {1.0F, 2.0F}) {
        fill(input, value, stream);
        first.replay();
        first.replay();
        scribble(stream);
        second.replay();
        CHECK(to_vector<float>(output, stream) == std::vector(count, value));
    }
}

TEST_CASE("a tensor dropped during a capture keeps its values for the replays", "[runtime][gpu]") {
    Stream stream = device().make_stream();
    Tensor constant({count}, DType::f32, stream);
    const Tensor output({count}, DType::f32, stream);
    fill(constant, 3, stream);
    const Graph graph(stream, [&] {
        copy(constant, output, stream);
        constant = {};
        scribble(stream);
    });
    for (int replay = 0; replay < 2; ++replay) {
        scribble(stream);
        graph.replay();
        CHECK(to_vector<float>(output, stream) == std::vector(count, 3.0F));
    }
}

TEST_CASE("a tensor dropped during a capture outlasts the work queued before it", "[runtime][gpu]") {
    using namespace std::chrono_literals;
    Stream stream = device().make_stream();
    Stream other = device().make_stream();
    Tensor constant({count}, DType::f32, stream);
    const Tensor output({count}, DType::f32, stream);
    fill(constant, 3, stream);
    stream.synchronize();
    hold_up(stream, 200ms);
    copy(constant, output, stream);
    {
        const Graph never_replayed(stream, [&] {
            fill(constant, 4, stream);
            constant = {};
        });
    }
    for (int attempt = 0; attempt < 5; ++attempt) {
        std::this_thread::sleep_for(20ms);
        scribble(other);
    }
    CHECK(to_vector<float>(output, stream) == std::vector(count, 3.0F));
}

TEST_CASE("a capture reuses the memory that it has dropped", "[runtime][gpu]") {
    Stream stream = device().make_stream();
    std::vector<void*> addresses;
    const Graph graph(stream, [&] {
        for (int i = 0; i < 2; ++i) {
            const Tensor temporary({count}, DType::f32, stream);
            fill(temporary, i, stream);
            addresses.push_back(temporary.data());
        }
    });
    CHECK(addresses[0] == addresses[1]);
}

}  // namespace
}  // namespace weft::test

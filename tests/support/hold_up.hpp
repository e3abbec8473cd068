#pragma once

#include <chrono>
#include <thread>

#include <weft/stream.hpp>

namespace weft::test {

/// Queues a pause, so that work which fails to wait for the stream runs first.
inline void hold_up(Stream& stream, std::chrono::microseconds time) {
    stream.enqueue([time] { std::this_thread::sleep_for(time); });
}

}  // namespace weft::test

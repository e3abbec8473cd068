#pragma once

#include <functional>
#include <memory>

#include <weft/device.hpp>

namespace weft {

namespace detail {
class EventBackend;
class StreamBackend;
}  // namespace detail

/// A point in a stream's work. It may be dropped while streams still wait on it.
class Event {
public:
    explicit Event(std::unique_ptr<detail::EventBackend> backend);
    Event(Event&& other) noexcept;
    Event& operator=(Event&& other) noexcept;
    ~Event();

    /// Whether all work before the event has finished. Does not wait.
    bool is_complete() const;
    /// Device time from `start` to this event. Both must be timed and complete, and from one device.
    double seconds_since(const Event& start) const;

    const detail::EventBackend& backend() const;

private:
    std::unique_ptr<detail::EventBackend> backend_;
};

struct EventOptions {
    bool timed = false;  ///< Needed for Event::seconds_since.
};

/// A queue of work that runs in order, apart from the host: a CUDA stream, or a worker thread on the CPU.
///
/// Every function that takes a stream returns once its work is queued, unless it says that it waits. Memory
/// that the work uses must stay valid until then; a Tensor made on the same stream does so by itself.
/// Use a stream from one thread at a time. Its queued work still runs after it is destroyed.
class Stream {
public:
    explicit Stream(std::shared_ptr<detail::StreamBackend> backend);
    Stream(Stream&& other) noexcept = default;
    Stream& operator=(Stream&& other) noexcept = default;
    ~Stream() = default;

    const Device& device() const;

    /// Marks the work queued so far.
    Event record(const EventOptions& options = {});
    /// Holds later work back until `event`, which must come from a stream at the same location.
    void wait(const Event& event);
    /// Queues a host function. On the CPU this is how to queue a kernel of your own. On a GPU it must not
    /// call CUDA, and cannot be captured. If it throws, the device fails with that exception.
    void enqueue(std::function<void()> function);

    /// Waits on the host for the work queued so far. Throws the device's failure if there is one.
    void synchronize();

    detail::StreamBackend& backend() const;

private:
    std::shared_ptr<detail::StreamBackend> backend_;
};

}  // namespace weft

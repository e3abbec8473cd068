#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include <weft/context.hpp>

#include "operation.hpp"

namespace weft::detail {

/// Host bytes for, or from, one other rank of the operation's group.
struct Message {
    int peer = 0;
    std::byte* data = nullptr;
    std::int64_t bytes = 0;
};

/// Carries host bytes among the ranks of a job: MPI, or the caller's all-gather. Thread-safe.
class Link {
public:
    Link(int rank, int size) : rank_(rank), size_(size) {}
    Link(const Link&) = delete;
    Link& operator=(const Link&) = delete;
    virtual ~Link() = default;

    int rank() const { return rank_; }
    int size() const { return size_; }

    /// If not, every rank of the job must take part in every exchange, and tags mean nothing.
    virtual bool is_point_to_point() const = 0;
    /// Collective, and the first call.
    virtual void connect(const Deadline& /*deadline*/) {}
    /// Returns once all the messages have left or arrived. There is at most one for each peer and direction,
    /// and none is empty. Messages with one tag keep their order.
    virtual void exchange(std::span<const Message> sends, std::span<const Message> receives, int tag,
                          const Deadline& deadline) = 0;
    /// Only if is_point_to_point(). Waits for a message with this tag, leaves it to be received, and returns
    /// its sender's rank in the operation's group.
    virtual int await_sender(int /*tag*/, const Deadline& /*deadline*/) { return -1; }
    /// The last call. With `abandon` it does nothing that needs another rank.
    virtual void close(bool /*abandon*/) noexcept {}

private:
    int rank_;
    int size_;
};

/// Throws CommError: the ranks disagree on the arguments. A negative `sent` stands for "more".
[[noreturn]] void throw_size_mismatch(const Operation& operation, int peer, std::int64_t expected,
                                      std::int64_t sent);

/// Throws InvalidArgument for a bad rank, size or callback.
std::shared_ptr<Link> make_callback_link(const Bootstrap& bootstrap);

}  // namespace weft::detail

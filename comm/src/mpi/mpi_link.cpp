// Only non-blocking MPI calls are made here, so every wait can end at its deadline. For that reason a
// subgroup is a tag on the one communicator: MPI_Comm_split has no non-blocking form.

#include "mpi/mpi_link.hpp"

#include <algorithm>
#include <set>
#include <shared_mutex>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "check.hpp"
#include "mpi/mpi_session.hpp"

namespace weft::detail {
namespace {

void check_mpi(int status, const Operation& operation) {
    if (status != MPI_SUCCESS) {
        throw CommError(operation.message(fmt::format("failed in MPI: {}", mpi_error_text(status))));
    }
}

/// At a slow 100 MB/s. MPI may move only a few fragments a poll, so sleeping meanwhile would throttle it.
std::chrono::nanoseconds time_to_move(std::span<const Message> messages) {
    std::chrono::nanoseconds time{};
    for (const Message& message : messages) {
        time += message.bytes * std::chrono::nanoseconds(10);
    }
    return time;
}

/// The requests of one exchange. Used on the progress thread alone.
class Requests {
public:
    explicit Requests(const Deadline& deadline) : deadline_(deadline), operation_(deadline.operation()) {}

    void post(const Message& piece, bool is_receive, int tag, MPI_Comm communicator) {
        const int peer = operation_.roster->world_ranks[piece.peer];
        const int bytes = static_cast<int>(piece.bytes);
        pieces_.push_back({piece.peer, bytes, is_receive});
        MPI_Request* request = &requests_.emplace_back(MPI_REQUEST_NULL);
        check_mpi(is_receive ? MPI_Irecv(piece.data, bytes, MPI_BYTE, peer, tag, communicator, request)
                             : MPI_Isend(piece.data, bytes, MPI_BYTE, peer, tag, communicator, request),
                  operation_);
    }

    /// Whether all have finished. Throws when there is no point in asking again.
    bool test() {
        for (; finished_ < requests_.size(); ++finished_) {
            if (!test_one(finished_)) {
                operation_.roster->job->throw_if_failed();
                if (deadline_.has_passed()) {
                    throw_timeout();
                }
                return false;
            }
        }
        return true;
    }

    /// Receives are withdrawn, so that a late message does not land in memory that has been reused.
    void abandon() {
        for (std::size_t i = 0; i < requests_.size(); ++i) {
            if (requests_[i] != MPI_REQUEST_NULL) {
                if (pieces_[i].is_receive) {
                    MPI_Cancel(&requests_[i]);
                }
                MPI_Request_free(&requests_[i]);
            }
        }
    }

private:
    struct Piece {
        int peer;
        int bytes;
        bool is_receive;
    };

    bool test_one(std::size_t index) {
        const Piece& piece = pieces_[index];
        int done = 0;
        MPI_Status status{};
        const int result = MPI_Test(&requests_[index], &done, &status);
        int error_class = MPI_SUCCESS;
        MPI_Error_class(result, &error_class);
        if (error_class == MPI_ERR_TRUNCATE) {
            throw_size_mismatch(operation_, piece.peer, piece.bytes, -1);
        }
        check_mpi(result, operation_);
        if (done != 0 && piece.is_receive) {
            int received = 0;
            MPI_Get_count(&status, MPI_BYTE, &received);
            if (received != piece.bytes) {
                throw_size_mismatch(operation_, piece.peer, piece.bytes, received);
            }
        }
        return done != 0;
    }

    [[noreturn]] void throw_timeout() {
        std::set<int> missing{pieces_[finished_].peer};
        for (std::size_t i = finished_ + 1; i < requests_.size(); ++i) {
            if (!test_one(i)) {
                missing.insert(pieces_[i].peer);
            }
        }
        operation_.throw_timeout(fmt::format("; it was waiting for the group's rank{} {}",
                                             missing.size() > 1 ? "s" : "", fmt::join(missing, ", ")));
    }

    const Deadline& deadline_;
    const Operation& operation_;
    std::vector<Piece> pieces_;
    std::vector<MPI_Request> requests_;
    std::size_t finished_ = 0;
};

class MpiLink final : public Link {
public:
    MpiLink(std::shared_ptr<MpiSession> session, MPI_Comm parent, int rank, int size,
            std::int64_t piece_bytes)
        : Link(rank, size), session_(std::move(session)), parent_(parent), piece_bytes_(piece_bytes) {}

    bool is_point_to_point() const override { return true; }

    void connect(const Deadline& deadline) override {
        auto duplicate = std::make_unique<MPI_Comm>(MPI_COMM_NULL);
        MPI_Request request = MPI_REQUEST_NULL;
        session_->poll([&] {
            if (request == MPI_REQUEST_NULL) {
                check_mpi(MPI_Comm_idup(parent_, duplicate.get(), &request), deadline.operation());
            }
            int done = 0;
            check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), deadline.operation());
            if (done != 0) {
                communicator_ = *duplicate;
                check_mpi(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN), deadline.operation());
            } else if (deadline.has_passed()) {
                std::ignore =
                    duplicate.release();  // The request cannot be cancelled, and may yet write here.
                deadline.operation().throw_timeout("; not every rank has made its Context");
            }
            return done != 0;
        });
    }

    void exchange(std::span<const Message> sends, std::span<const Message> receives, int tag,
                  const Deadline& deadline) override {
        const std::shared_lock lock = keep_open(deadline.operation());
        Requests requests(deadline);
        bool posted = false;
        const auto step = [&] {
            try {
                if (!std::exchange(posted, true)) {
                    post(receives, /*is_receive=*/true, tag, requests);
                    post(sends, /*is_receive=*/false, tag, requests);
                }
                return requests.test();
            } catch (...) {
                requests.abandon();
                throw;
            }
        };
        session_->poll(step, time_to_move(sends) + time_to_move(receives));
    }

    int await_sender(int tag, const Deadline& deadline) override {
        const std::shared_lock lock = keep_open(deadline.operation());
        MPI_Status status{};
        session_->poll([&] {
            int found = 0;
            check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag, communicator_, &found, &status), deadline.operation());
            if (found == 0) {
                deadline.check();
            }
            return found != 0;
        });
        // No other group of this rank's has the tag, so the sender is a member.
        const std::vector<int>& members = deadline.operation().roster->world_ranks;
        return static_cast<int>(std::ranges::find(members, status.MPI_SOURCE) - members.begin());
    }

    void close(bool abandon) noexcept override {
        const std::unique_lock lock(open_mutex_);
        // An abandoned communicator is never freed, so that no later one can inherit its stray messages.
        if (!abandon && !mpi_is_finalised()) {
            try {
                session_->poll([&] {
                    MPI_Comm_free(&communicator_);
                    return true;
                });
            } catch (...) {
                abandon = true;
            }
        }
        session_->set_peers_in_step(!abandon);
        session_.reset();
    }

private:
    std::shared_lock<std::shared_mutex> keep_open(const Operation& operation) {
        std::shared_lock lock(open_mutex_);
        if (!session_) {
            throw CommError(operation.message("was still queued when its Context was destroyed"));
        }
        return lock;
    }

    void post(std::span<const Message> messages, bool is_receive, int tag, Requests& requests) const {
        for (const Message& message : messages) {
            for (std::int64_t offset = 0; offset < message.bytes; offset += piece_bytes_) {
                requests.post(
                    {message.peer, message.data + offset, std::min(piece_bytes_, message.bytes - offset)},
                    is_receive, tag, communicator_);
            }
        }
    }

    std::shared_mutex open_mutex_;  // Exchanges share it; close() waits for them.
    std::shared_ptr<MpiSession> session_;
    MPI_Comm parent_;
    MPI_Comm communicator_ = MPI_COMM_NULL;
    std::int64_t piece_bytes_;
};

}  // namespace

std::shared_ptr<Link> make_mpi_link(MPI_Comm communicator, std::int64_t piece_bytes) {
    const Check check("Context");
    check.that(communicator != MPI_COMM_NULL, "the communicator is MPI_COMM_NULL");
    std::shared_ptr<MpiSession> session = MpiSession::join();
    int rank = 0;
    int size = 0;
    int is_inter = 0;
    session->poll([&] {
        MPI_Comm_rank(communicator, &rank);
        MPI_Comm_size(communicator, &size);
        MPI_Comm_test_inter(communicator, &is_inter);
        return true;
    });
    check.that(is_inter == 0, "the communicator joins two groups, and Weft needs an intra-communicator");
    return std::make_shared<MpiLink>(std::move(session), communicator, rank, size, piece_bytes);
}

}  // namespace weft::detail

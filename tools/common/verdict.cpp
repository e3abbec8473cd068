#include "common/verdict.hpp"

#include <chrono>
#include <cstdio>
#include <thread>
#include <utility>

#include <fmt/format.h>

namespace weft::tools {
namespace {

constexpr auto patience = std::chrono::seconds(5);
constexpr auto poll_interval = std::chrono::milliseconds(1);
constexpr int failure_tag = 1;

// The layout of MPI_2INT: MPI_MINLOC finds the least precedence, and carries its status along.
struct Vote {
    int precedence;
    int status;
};

}  // namespace

Verdict::Verdict(std::string program) : program_(std::move(program)) {
    MPI_Comm_dup(MPI_COMM_WORLD, &ranks_);
    MPI_Comm_rank(ranks_, &rank_);
    MPI_Comm_size(ranks_, &size_);
}

int Verdict::agree(int status, std::string_view message) {
    std::fflush(stdout);
    Vote vote{.precedence = 2 * size_, .status = status};
    if (!message.empty()) {
        vote.precedence = rank_;
        tell_higher_ranks();
    } else if (status != 0) {
        vote.precedence = size_ + rank_;
    }

    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(MPI_IN_PLACE, &vote, 1, MPI_2INT, MPI_MINLOC, ranks_, &request);
    const auto deadline = std::chrono::steady_clock::now() + patience;
    for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
        if (!message.empty() && std::chrono::steady_clock::now() > deadline && !lower_rank_failed()) {
            print(message);
            MPI_Abort(MPI_COMM_WORLD, status);
        }
        std::this_thread::sleep_for(poll_interval);
    }

    if (vote.precedence == rank_) {
        print(message);
    }
    if (vote.status != 0) {
        // The launcher kills all ranks when one exits, so the message must be out first.
        MPI_Barrier(ranks_);
    }
    return vote.status;
}

void Verdict::tell_higher_ranks() const {
    for (int rank = rank_ + 1; rank < size_; ++rank) {
        MPI_Request request = MPI_REQUEST_NULL;
        MPI_Isend(nullptr, 0, MPI_BYTE, rank, failure_tag, ranks_, &request);
        MPI_Request_free(&request);
    }
}

bool Verdict::lower_rank_failed() const {
    int found = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, failure_tag, ranks_, &found, MPI_STATUS_IGNORE);
    return found != 0;
}

void Verdict::print(std::string_view message) const {
    fmt::print(stderr, "{}: {}\n", program_, message);
}

}  // namespace weft::tools

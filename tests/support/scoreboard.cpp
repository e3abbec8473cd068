#include "support/scoreboard.hpp"

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include <fmt/format.h>
#include <mpi.h>

namespace weft::test {
namespace {

constexpr int most_reports_per_test = 10;

enum Outcome : unsigned char { passed, skipped, failed };

/// In one write, so that the lines of different ranks do not mix.
void print(const std::string& text) {
    std::fputs(text.c_str(), stdout);
    std::fflush(stdout);
}

/// Sleeps while it waits, since the ranks that it waits for may need this core.
int worst_over_ranks(int outcome) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(MPI_IN_PLACE, &outcome, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD, &request);
    for (int done = 0; done == 0; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
        MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    return outcome;
}

}  // namespace

Scoreboard& scoreboard() {
    static Scoreboard board;
    return board;
}

void Scoreboard::start_run(bool keep_going) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
    keep_going_ = keep_going;
}

void Scoreboard::start_test(std::string name) {
    test_name_ = std::move(name);
    test_start_ = std::chrono::steady_clock::now();
    skip_reason_.clear();
    test_skipped_ = false;
    test_failures_ = 0;
}

void Scoreboard::note_skip(std::string_view reason) {
    test_skipped_ = true;
    skip_reason_ = fmt::format(" ({})", reason);
}

void Scoreboard::note_failure(std::string_view report, bool leaves_test) {
    if (++test_failures_ <= most_reports_per_test || leaves_test) {
        print(fmt::format("\nrank {}: failure in \"{}\"\n{}\n", rank_, test_name_, report));
    }
    if (leaves_test && ranks_ > 1) {
        ++failed_;
        print_totals();
        abort_run();
    }
}

void Scoreboard::finish_test() {
    const int unless_failed = test_skipped_ ? skipped : passed;
    const int outcome = worst_over_ranks(test_failures_ > 0 ? failed : unless_failed);
    const char* label = "ok";
    if (outcome == failed) {
        ++failed_;
        label = "FAILED";
    } else if (outcome == skipped) {
        ++skipped_;
        label = "skip";
    } else {
        ++passed_;
    }
    if (rank_ == 0) {
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - test_start_;
        print(fmt::format("{:<6} {:6.2f} s  {}{}\n", label, taken.count(), test_name_, skip_reason_));
    }
    if (outcome == failed && ranks_ > 1 && !keep_going_) {
        finish_run();
        worst_over_ranks(outcome);  // Lets rank 0 print before any rank ends the job.
        abort_run();
    }
}

int Scoreboard::finish_run() const {
    if (rank_ == 0) {
        print_totals();
    }
    return failed_ > 0 ? 1 : 0;
}

void Scoreboard::print_totals() const {
    print(fmt::format("{} passed, {} failed, {} skipped\n", passed_, failed_, skipped_));
}

void Scoreboard::abort_run() const {
    MPI_Abort(MPI_COMM_WORLD, 1);
    std::_Exit(1);
}

}  // namespace weft::test

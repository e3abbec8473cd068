#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace weft::test {

/// Counts tests over all ranks and prints the run: progress from rank 0, failures from wherever they happen.
class Scoreboard {
public:
    /// MPI must be running. With `keep_going`, a test whose checks failed does not end the run.
    void start_run(bool keep_going);

    void start_test(std::string name);
    void note_skip(std::string_view reason);
    /// `leaves_test` says that this rank has left the test's path, so that the others may wait for it in
    /// vain.
    void note_failure(std::string_view report, bool leaves_test);
    /// Collective.
    void finish_test();

    bool is_empty() const { return passed_ + failed_ + skipped_ == 0; }
    /// Prints the totals, and returns the exit status.
    int finish_run() const;

private:
    void print_totals() const;
    [[noreturn]] void abort_run() const;

    int rank_ = 0;
    int ranks_ = 1;
    bool keep_going_ = false;
    int passed_ = 0;
    int failed_ = 0;
    int skipped_ = 0;

    std::string test_name_;
    std::chrono::steady_clock::time_point test_start_;
    std::string skip_reason_;
    bool test_skipped_ = false;
    int test_failures_ = 0;
};

Scoreboard& scoreboard();

}  // namespace weft::test

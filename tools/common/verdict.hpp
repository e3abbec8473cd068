#pragma once

#include <string>
#include <string_view>

#include <mpi.h>

namespace weft::tools {

/// Brings the ranks to one exit status and one message. It has a communicator of its own, which lasts until
/// MPI_Finalize, so it works whatever state the library's are in.
class Verdict {
public:
    /// Collective over MPI_COMM_WORLD.
    explicit Verdict(std::string program);

    int rank() const { return rank_; }

    /// Waits for all ranks. Returns the status of the lowest rank that has failed, whose message is printed;
    /// ranks that have a message come first.
    ///
    /// The others may be blocked in a collective that this rank will never join. So a rank with a message
    /// waits only a few seconds, then prints it and aborts the job with its status.
    int agree(int status, std::string_view message = {});

private:
    void tell_higher_ranks() const;
    bool lower_rank_failed() const;
    void print(std::string_view message) const;

    std::string program_;
    MPI_Comm ranks_ = MPI_COMM_NULL;
    int rank_ = 0;
    int size_ = 1;
};

}  // namespace weft::tools

#include "mpi/mpi_session.hpp"

#include <algorithm>
#include <array>

#include <mpi.h>

#include "check.hpp"
#include "operation.hpp"

namespace weft::detail {
namespace {

struct ProcessState {
    std::mutex mutex;
    std::weak_ptr<MpiSession> session;
    bool weft_started_mpi = false;
};

ProcessState& process_state() {
    static ProcessState state;
    return state;
}

/// Returns whether it had to start MPI.
bool ensure_mpi_runs() {
    const Check check("Context");
    int was_running = 0;
    MPI_Initialized(&was_running);
    int level = MPI_THREAD_SINGLE;
    const int status = was_running != 0 ? MPI_Query_thread(&level)
                                        : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    check.that<CommError>(status == MPI_SUCCESS, "MPI did not start (error {})", status);
    check.that<CommError>(
        level >= MPI_THREAD_SERIALIZED,
        "Weft calls MPI from a thread of its own, which this MPI's thread level forbids; start "
        "it with MPI_Init_thread and MPI_THREAD_MULTIPLE");
    return was_running == 0;
}

}  // namespace

bool mpi_is_finalised() {
    int finalised = 0;
    MPI_Finalized(&finalised);
    return finalised != 0;
}

std::string mpi_error_text(int code) {
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    return text.data();
}

std::shared_ptr<MpiSession> MpiSession::join() {
    ProcessState& process = process_state();
    const std::lock_guard lock(process.mutex);
    Check("Context").that<CommError>(
        !mpi_is_finalised(),
        "MPI has been finalised and cannot start again; to make one Context after "
        "another, start MPI yourself or keep the first one alive");
    std::shared_ptr<MpiSession> session = process.session.lock();
    if (!session) {
        process.weft_started_mpi |= ensure_mpi_runs();
        session = std::make_shared<MpiSession>();
        process.session = session;
    }
    return session;
}

MpiSession::MpiSession() : thread_([this] { make_progress(); }) {}

MpiSession::~MpiSession() {
    {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();

    ProcessState& process = process_state();
    const std::lock_guard lock(process.mutex);
    if (process.weft_started_mpi && process.session.expired() && !mpi_is_finalised()) {
        int size = 0;
        MPI_Comm_size(MPI_COMM_WORLD, &size);
        if (peers_in_step_ || size == 1) {
            MPI_Finalize();
        }
    }
}

void MpiSession::poll(const std::function<bool()>& step, std::chrono::nanoseconds busy_for) {
    std::future<void> finished;
    {
        const std::lock_guard lock(mutex_);
        new_tasks_.push_back({&step, Clock::now() + busy_for, {}});
        finished = new_tasks_.back().finished.get_future();
    }
    wake_.notify_one();
    finished.get();
}

bool MpiSession::advance(Task& task) {
    try {
        Check("Context").that<CommError>(!mpi_is_finalised(), "MPI was finalised while Weft still used it");
        if (!(*task.step)()) {
            return false;
        }
        task.finished.set_value();
    } catch (...) {
        task.finished.set_exception(std::current_exception());
    }
    return true;
}

void MpiSession::make_progress() {
    std::list<Task> tasks;
    const auto has_news = [this] { return stopping_ || !new_tasks_.empty(); };
    while (true) {
        const auto busiest = std::ranges::max_element(tasks, {}, &Task::busy_until);
        const Clock::duration pause =
            tasks.empty() ? Clock::duration::zero() : polling_pause(Clock::now() - busiest->busy_until);
        {
            std::unique_lock lock(mutex_);
            if (tasks.empty()) {
                wake_.wait(lock, has_news);
            } else if (pause > Clock::duration::zero()) {
                wake_.wait_for(lock, pause, has_news);
            }
            if (stopping_) {
                return;
            }
            tasks.splice(tasks.end(), new_tasks_);
        }
        for (auto task = tasks.begin(); task != tasks.end();) {
            task = advance(*task) ? tasks.erase(task) : std::next(task);
        }
        if (!tasks.empty() && pause == Clock::duration::zero()) {
            std::this_thread::yield();
        }
    }
}

}  // namespace weft::detail

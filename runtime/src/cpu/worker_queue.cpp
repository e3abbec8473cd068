#include "cpu/worker_queue.hpp"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

namespace weft::detail {

struct WorkerQueue::Shared {
    void work() {
        std::unique_lock lock(mutex);
        while (true) {
            has_work.wait(lock, [&] { return stopping || !tasks.empty(); });
            if (tasks.empty()) {
                return;
            }
            std::function<void()> task = std::move(tasks.front());
            lock.unlock();
            task();
            task = nullptr;  // What it captured may push more when destroyed.
            lock.lock();
            tasks.pop_front();
            if (tasks.empty()) {
                is_idle.notify_all();
            }
        }
    }

    std::mutex mutex;
    std::condition_variable has_work;
    std::condition_variable is_idle;
    std::deque<std::function<void()>> tasks;  // The running task keeps its place at the front.
    bool stopping = false;
};

WorkerQueue::WorkerQueue(std::shared_ptr<FailureSlot> failure)
    : failure_(std::move(failure)),
      shared_(std::make_shared<Shared>()),
      thread_([shared = shared_] { shared->work(); }) {}

WorkerQueue::~WorkerQueue() {
    // A task may hold the last reference to its own stream, and a thread cannot wait for itself.
    const bool can_join = !is_own_thread() && wait_until_idle();
    {
        const std::lock_guard lock(shared_->mutex);
        shared_->stopping = true;
    }
    shared_->has_work.notify_one();
    if (can_join) {
        thread_.join();
    } else {
        thread_.detach();
    }
}

void WorkerQueue::push(std::function<void()> task) {
    {
        const std::lock_guard lock(shared_->mutex);
        shared_->tasks.push_back(std::move(task));
    }
    shared_->has_work.notify_one();
}

bool WorkerQueue::wait_until_idle() {
    constexpr std::chrono::milliseconds failure_poll(10);
    constexpr std::chrono::seconds grace_after_failure(2);
    const auto idle = [&] { return shared_->tasks.empty(); };
    std::unique_lock lock(shared_->mutex);
    while (!failure_->is_set()) {
        if (shared_->is_idle.wait_for(lock, failure_poll, idle)) {
            return true;
        }
    }
    return shared_->is_idle.wait_for(lock, grace_after_failure, idle);
}

}  // namespace weft::detail

#include "store/client/job_thread.hpp"

#include <algorithm>
#include <utility>

#include "runtime/cpu/thread_pool.hpp"
#include "runtime/os/thread.hpp"

namespace kvferry::detail::store {
namespace {

/// GPU completion does not wake this thread, so it polls.
constexpr auto kPollInterval = std::chrono::microseconds(150);

/// An engine never blocks on a job, and a spinning thread would slow the one that runs its model.
bool should_spin(const std::list<std::unique_ptr<PolledJob>>& jobs, Time last_activity) {
  return Clock::now() - last_activity < copy_spin_time() &&
         std::ranges::any_of(jobs, &PolledJob::has_waiter);
}

}  // namespace

JobThread::JobThread(const char* name) : thread_(start_thread(name, [this] { run(); })) {}

JobThread::~JobThread() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  posted_.notify_one();
  thread_.join();
}

void JobThread::post(std::unique_ptr<PolledJob> job) {
  {
    const std::scoped_lock lock(mutex_);
    incoming_.push_back(std::move(job));
  }
  posted_.notify_one();
}

void JobThread::run() {
  std::list<std::unique_ptr<PolledJob>> jobs;
  Time last_activity;
  while (true) {
    {
      std::unique_lock lock(mutex_);
      if (jobs.empty()) {
        posted_.wait(lock, [&] { return closing_ || !incoming_.empty(); });
        if (incoming_.empty()) return;
      } else if (incoming_.empty() && !should_spin(jobs, last_activity)) {
        posted_.wait_for(lock, kPollInterval);
      }
      if (!incoming_.empty()) last_activity = Clock::now();
      jobs.splice(jobs.end(), incoming_);
    }
    for (auto job = jobs.begin(); job != jobs.end();) {
      if ((*job)->advance(closing_)) {
        job = jobs.erase(job);
        last_activity = Clock::now();
      } else {
        ++job;
      }
    }
    std::this_thread::yield();
  }
}

}  // namespace kvferry::detail::store

// The thread on which a client's puts, or its restores, run.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

namespace kvferry::detail::store {

/// Work that a JobThread polls until it has ended.
class PolledJob {
 public:
  PolledJob() = default;
  virtual ~PolledJob() = default;
  PolledJob(const PolledJob&) = delete;
  PolledJob& operator=(const PolledJob&) = delete;
  PolledJob(PolledJob&&) = delete;
  PolledJob& operator=(PolledJob&&) = delete;

  /// Does what can be done without waiting for a stream, and returns whether the job has ended.
  /// `closing` asks the job to end as soon as that is safe.
  virtual bool advance(bool closing) noexcept = 0;
  /// Whether a caller is blocked until the job ends.
  [[nodiscard]] virtual bool has_waiter() const = 0;
};

/// Polls its jobs in the order of posting, so that a waiting job does not block later ones. The
/// thread sleeps while it has no jobs.
class JobThread {
 public:
  explicit JobThread(const char* name);
  /// Asks all jobs to end, and returns when they have.
  ~JobThread();
  JobThread(const JobThread&) = delete;
  JobThread& operator=(const JobThread&) = delete;
  JobThread(JobThread&&) = delete;
  JobThread& operator=(JobThread&&) = delete;

  void post(std::unique_ptr<PolledJob> job);

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::list<std::unique_ptr<PolledJob>> incoming_;
  std::atomic<bool> closing_{false};
  std::jthread thread_;
};

}  // namespace kvferry::detail::store

#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

namespace kvferry::detail::store {

class PolledJob {
 public:
  PolledJob() = default;
  virtual ~PolledJob() = default;
  PolledJob(const PolledJob&) = delete;
  PolledJob& operator=(const PolledJob&) = delete;
  PolledJob(PolledJob&&) = delete;
  PolledJob& operator=(PolledJob&&) = delete;

  /// Does what it can without waiting for a caller's stream. Returns whether it has ended.
  virtual bool advance(bool closing) noexcept = 0;
};

/// A thread that takes jobs in order, passing over those that wait. It sleeps while it has none.
class JobThread {
 public:
  explicit JobThread(const char* name);
  /// Returns when all jobs have ended.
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
  std::thread thread_;
};

}  // namespace kvferry::detail::store

#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

namespace kvferry::detail::store {

class Job {
 public:
  Job() = default;
  virtual ~Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  Job(Job&&) = delete;
  Job& operator=(Job&&) = delete;

  /// Does what it can without waiting for a caller's stream. Returns whether it has ended.
  virtual bool advance(bool closing) noexcept = 0;
};

/// A thread that takes jobs in order, passing over those that wait. It sleeps while it has none.
class Lane {
 public:
  explicit Lane(const char* name);
  /// Returns when all jobs have ended.
  ~Lane();
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  Lane(Lane&&) = delete;
  Lane& operator=(Lane&&) = delete;

  void post(std::unique_ptr<Job> job);

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::list<std::unique_ptr<Job>> incoming_;
  std::atomic<bool> closing_{false};
  std::thread thread_;
};

}  // namespace kvferry::detail::store

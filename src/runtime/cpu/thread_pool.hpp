// The worker threads for CPU copies and top-k, and how long waiting threads spin.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/clock.hpp"

namespace kvferry::detail {

/// The number of cores that this process may run on, within its container's quota.
unsigned usable_cores();

/// How long a waiting thread polls before it sleeps. Waking up costs tens of microseconds, but on a
/// small machine a polling thread takes a core from the work that it waits for.
Duration spin_time();
/// The spin time when waiting for a copy between host and GPU, which takes longer.
inline Duration copy_spin_time() { return 25 * spin_time(); }

/// How many of the pool's threads poll for `spin_time` before they sleep. None on a small machine.
unsigned polling_threads();

/// The size of a copy task: large enough to outweigh the cost of scheduling it.
constexpr std::uint64_t kTaskBytes = 1U << 20U;

/// Runs batches of independent tasks in FIFO order, without allocating.
class ThreadPool {
 public:
  /// A set of numbered tasks. The caller owns the batch; the pool links it into its queue.
  class Batch {
   public:
    Batch() = default;
    virtual ~Batch() = default;
    Batch(const Batch&) = delete;
    Batch& operator=(const Batch&) = delete;
    Batch(Batch&&) = delete;
    Batch& operator=(Batch&&) = delete;

    virtual void run(std::size_t task) noexcept = 0;
    /// Called once after the last task. The pool does not touch the batch again.
    virtual void finished() noexcept {}

   private:
    friend class ThreadPool;
    std::size_t tasks_ = 0;
    std::size_t started_ = 0;
    std::size_t unfinished_ = 0;
    bool awaited_ = false;
    Batch* next_ = nullptr;
  };

  /// The process-wide pool. A forked child gets a new one.
  static ThreadPool& shared();

  explicit ThreadPool(unsigned threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ThreadPool(ThreadPool&&) = delete;
  ThreadPool& operator=(ThreadPool&&) = delete;

  [[nodiscard]] std::size_t size() const { return threads_.size(); }

  /// Returns at once. `batch` must live until its `finished` is called. `tasks` must be at least 1.
  void submit(Batch& batch, std::size_t tasks);
  /// Returns when all tasks have run, and does not call `finished`.
  void run(Batch& batch, std::size_t tasks);

 private:
  void enqueue(Batch& batch, std::size_t tasks, bool awaited);
  void worker_loop();
  void poll_for_work(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable batch_ended_;
  Batch* first_ = nullptr;
  Batch* last_ = nullptr;
  std::atomic<bool> queued_{false};  ///< Mirrors `first_`, for threads that poll without the lock.
  std::size_t polling_ = 0;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

/// Calls `run(task)` for each task, on the shared pool if there are several. After all tasks have
/// ended, rethrows the exception of the lowest-numbered task that failed.
void for_each_task(std::size_t tasks, const std::function<void(std::size_t)>& run);

}  // namespace kvferry::detail

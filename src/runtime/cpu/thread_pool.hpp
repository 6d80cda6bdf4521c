#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/clock.hpp"

namespace kvferry::detail {

/// The cores that this process may run on.
unsigned usable_cores();

/// How long a thread that expects news polls before it sleeps. Waking costs tens of microseconds,
/// but on a small machine the core is needed for the work itself.
Duration spin_time();
/// The same for the end of a copy over the host link, which takes that much longer.
inline Duration copy_spin_time() { return 25 * spin_time(); }

/// Enough work for one task to outweigh handing it out.
constexpr std::uint64_t kTaskBytes = 1U << 20U;

/// Runs batches of independent tasks, first come first served, and allocates nothing to do so.
class ThreadPool {
 public:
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

  /// The pool of this process; a forked child gets one of its own.
  static ThreadPool& shared();

  explicit ThreadPool(unsigned threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ThreadPool(ThreadPool&&) = delete;
  ThreadPool& operator=(ThreadPool&&) = delete;

  [[nodiscard]] std::size_t size() const { return threads_.size(); }

  /// Returns at once; `batch` must live until its `finished`. Needs one task or more.
  void submit(Batch& batch, std::size_t tasks);
  /// Returns when all tasks have run, and does not call `finished`.
  void run(Batch& batch, std::size_t tasks);

 private:
  void enqueue(Batch& batch, std::size_t tasks, bool awaited);
  void worker_loop();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable batch_ended_;
  Batch* first_ = nullptr;
  Batch* last_ = nullptr;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

/// Calls `run(task)` for each, on the shared pool if there are several. Once all have ended it
/// throws what the first that failed threw.
void for_each_task(std::size_t tasks, const std::function<void(std::size_t)>& run);

}  // namespace kvferry::detail

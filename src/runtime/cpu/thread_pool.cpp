#include "runtime/cpu/thread_pool.hpp"
#include "runtime/os/fork_guard.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <exception>
#include <fstream>
#include <memory>

namespace kvferry::detail {
namespace {

// Copies are bound by memory bandwidth, which this many threads nearly saturate.
constexpr unsigned kMaxPoolThreads = 8;

constexpr unsigned kCoresToPollOn = 8;

// The pool's lock is held for far less time than it takes to sleep on it and wake up.
void lock_promptly(std::unique_lock<std::mutex>& lock) {
  constexpr int kAttempts = 200;
  for (int i = 0; i < kAttempts; ++i) {
    if (lock.try_lock()) return;
  }
  lock.lock();
}

/// The cores' worth of time that a container's cgroup, of version 2 or 1, allows; 0 for no limit.
unsigned cpu_quota() {
  double quota = 0;
  double period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
  std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? static_cast<unsigned>(std::ceil(quota / period)) : 0;
}

}  // namespace

unsigned usable_cores() {
  static const unsigned quota = cpu_quota();
  cpu_set_t allowed;
  const unsigned cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                             ? static_cast<unsigned>(CPU_COUNT(&allowed))
                             : std::max(1U, std::thread::hardware_concurrency());
  return quota == 0 ? cores : std::min(cores, quota);
}

Duration spin_time() {
  static const Duration time =
      std::chrono::microseconds(usable_cores() >= kCoresToPollOn ? 2000 : 20);
  return time;
}

unsigned polling_threads() {
  static const unsigned count =
      usable_cores() >= kCoresToPollOn ? std::min(usable_cores(), 16U) / 4 : 0;
  return count;
}

ThreadPool& ThreadPool::shared() {
  struct ProcessPool {
    ForkGuard fork_guard;
    ThreadPool pool{std::min(usable_cores(), kMaxPoolThreads)};
  };
  // The pool is never destroyed: agents may outlive static destructors, and a forked child cannot
  // join its parent's threads. There is no lock, because a fork could happen while it is held.
  static std::atomic<ProcessPool*> current{nullptr};
  ProcessPool* seen = current.load();
  if (seen != nullptr && !seen->fork_guard.forked()) return seen->pool;
  auto fresh = std::make_unique<ProcessPool>();
  return current.compare_exchange_strong(seen, fresh.get()) ? fresh.release()->pool : seen->pool;
}

ThreadPool::ThreadPool(unsigned threads) {
  threads_.reserve(threads);
  try {
    for (unsigned i = 0; i < threads; ++i) threads_.emplace_back([this] { worker_loop(); });
  } catch (const std::system_error& error) {
    if (threads_.empty()) fail(ErrorCode::system, "could not start a thread: ", error.what());
  }
}

ThreadPool::~ThreadPool() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  has_work_.notify_all();
}

void ThreadPool::submit(Batch& batch, std::size_t tasks) { enqueue(batch, tasks, false); }

void ThreadPool::run(Batch& batch, std::size_t tasks) {
  if (tasks <= 1) {
    if (tasks == 1) batch.run(0);
    return;
  }
  enqueue(batch, tasks, true);
  std::unique_lock lock(mutex_);
  batch_ended_.wait(lock, [&] { return batch.unfinished_ == 0; });
}

void ThreadPool::enqueue(Batch& batch, std::size_t tasks, bool awaited) {
  std::size_t awake = 0;
  {
    std::unique_lock lock(mutex_, std::defer_lock);
    lock_promptly(lock);
    awake = first_ == nullptr ? polling_ : 0;
    batch.tasks_ = batch.unfinished_ = tasks;
    batch.started_ = 0;
    batch.awaited_ = awaited;
    batch.next_ = nullptr;
    (first_ == nullptr ? first_ : last_->next_) = &batch;
    last_ = &batch;
    queued_.store(true);
  }
  for (std::size_t i = awake; i < std::min(tasks, size()); ++i) has_work_.notify_one();
}

/// Waits a little for a task without sleeping. Call with the lock held, which it is again on
/// return.
void ThreadPool::poll_for_work(std::unique_lock<std::mutex>& lock) {
  const Time end = Clock::now() + spin_time();
  ++polling_;
  while (first_ == nullptr && Clock::now() < end) {
    lock.unlock();
    while (!queued_.load() && Clock::now() < end) std::this_thread::yield();
    lock_promptly(lock);
  }
  --polling_;
}

void ThreadPool::worker_loop() {
  pthread_setname_np(pthread_self(), "kvferry-copy");
  std::unique_lock lock(mutex_);
  while (true) {
    if (first_ == nullptr && polling_ < polling_threads()) poll_for_work(lock);
    has_work_.wait(lock, [&] { return first_ != nullptr || stopping_; });
    if (first_ == nullptr) return;
    Batch& batch = *first_;
    const std::size_t task = batch.started_++;
    if (batch.started_ == batch.tasks_) first_ = batch.next_;
    queued_.store(first_ != nullptr);
    lock.unlock();
    batch.run(task);
    lock_promptly(lock);
    if (--batch.unfinished_ > 0) continue;
    if (batch.awaited_) {
      batch_ended_.notify_all();
    } else {
      lock.unlock();
      batch.finished();
      lock_promptly(lock);
    }
  }
}

void for_each_task(std::size_t tasks, const std::function<void(std::size_t)>& run) {
  if (tasks <= 1) {
    if (tasks == 1) run(0);
    return;
  }
  struct FunctionBatch final : ThreadPool::Batch {
    void run(std::size_t task) noexcept override {
      try {
        (*call)(task);
      } catch (...) {
        errors[task] = std::current_exception();
      }
    }

    const std::function<void(std::size_t)>* call = nullptr;
    std::vector<std::exception_ptr> errors;
  } batch;
  batch.call = &run;
  batch.errors.resize(tasks);
  ThreadPool::shared().run(batch, tasks);
  for (const std::exception_ptr& error : batch.errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace kvferry::detail

#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/error.hpp"
#include "kvferry/stats.hpp"
#include "runtime/clock.hpp"
#include "runtime/cpu/thread_pool.hpp"
#include "runtime/os/fork_guard.hpp"
#include "runtime/progress.hpp"

namespace kvferry::detail {

/// The state behind a `Handle`. The thread that does the work writes the result once; after that,
/// any thread may read it.
class HandleState {
 public:
  /// `cancel` is called with the code that the operation should end with: `cancelled` or `timeout`.
  explicit HandleState(std::function<void(ErrorCode)> cancel, Duration spin = spin_time(),
                       std::shared_ptr<const LayerProgress> progress = nullptr)
      : cancel_(std::move(cancel)), spin_(spin), progress_(std::move(progress)) {}

  /// Sets the callback for `Handle::ready`, which only sends have. Call before sharing this object.
  void on_ready(std::function<void(const ReadyOptions&)> ready) { ready_ = std::move(ready); }
  /// Publishes the result and wakes all waiters. Call once.
  void finish(Stats stats, std::optional<Error> error, std::string meta = {});
  /// Makes sleeping waiters spin again. Call shortly before `finish`, to hide the time to wake up.
  void wake_waiters();
  /// Calls `notify` when the operation is done: now if it already is, otherwise from `finish`.
  void when_done(std::function<void()> notify);

  [[nodiscard]] bool done() const { return done_.load(std::memory_order_acquire); }
  /// Returns whether the operation is done.
  bool wait_until(Time deadline);
  /// Whether a thread is in `wait_until`.
  [[nodiscard]] bool has_waiter() const { return waiters_.load(std::memory_order_relaxed) > 0; }
  void cancel(ErrorCode cause) const;
  void ready(const ReadyOptions& options) const;
  /// Null for an operation that does not report its layers.
  [[nodiscard]] const LayerProgress* progress() const { return progress_.get(); }

  /// The result; valid only once `done()`.
  [[nodiscard]] const Stats& stats() const { return stats_; }
  [[nodiscard]] const std::optional<Error>& error() const { return error_; }
  [[nodiscard]] const std::string& meta() const { return meta_; }

 private:
  void require_own_process() const;
  void spin_and_sleep_until(Time deadline);

  ForkGuard fork_guard_;
  std::function<void(ErrorCode)> cancel_;
  std::function<void(const ReadyOptions&)> ready_;
  Duration spin_;  ///< How long a wait polls before it sleeps.
  std::shared_ptr<const LayerProgress> progress_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<bool> done_{false};
  std::atomic<int> waiters_{0};
  std::uint64_t wakeups_ = 0;
  Stats stats_;
  std::optional<Error> error_;
  std::string meta_;
  std::vector<std::function<void()>> done_callbacks_;
};

}  // namespace kvferry::detail

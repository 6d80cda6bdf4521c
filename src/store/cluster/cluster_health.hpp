// The circuit breaker: judges from the latest questions to the cluster whether to ask another.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <set>

#include "runtime/clock.hpp"

namespace kvferry::detail::store {

/// A background thread has a low priority, so its times say little about what a lookup would wait.
enum class Asker : std::uint8_t { foreground, background };

/// Thread-safe. It starts out as failed, until a question has been answered.
class ClusterHealth {
 public:
  /// Times `ask()`, which is a small call and returns whether it has succeeded.
  template <typename Ask>
  void time(Asker asker, const Ask& ask) {
    std::unique_lock lock(mutex_);
    const auto started = open_.insert(Clock::now());
    lock.unlock();
    const bool answered = ask();
    lock.lock();
    const Duration taken = Clock::now() - *started;
    was_slow_ = taken > kPrompt;
    if (asker == Asker::foreground) {
      latest_times_.at(answers_++ % latest_times_.size()) = taken;
    }
    has_failed_ = !answered;
    if (has_failed_) failed_at_ = Clock::now();
    open_.erase(started);
  }

  /// Whether a lookup should wait for the cluster.
  [[nodiscard]] bool is_prompt() const {
    const std::scoped_lock lock(mutex_);
    return !was_slow_ && answers_within(kPrompt);
  }
  /// The median time of the latest answers in the foreground, which one stall does not change.
  [[nodiscard]] Duration usual_time() const {
    const std::scoped_lock lock(mutex_);
    auto times = latest_times_;
    std::ranges::sort(times);
    return times[times.size() / 2];
  }
  /// Whether pages should be sent, and a flush wait for that.
  [[nodiscard]] bool is_reachable() const {
    const std::scoped_lock lock(mutex_);
    return answers_within(std::chrono::seconds(5));
  }
  /// The cluster may have lost anything that was there before this time.
  [[nodiscard]] Time failed_at() const {
    const std::scoped_lock lock(mutex_);
    return failed_at_;
  }

 private:
  static constexpr Duration kPrompt = std::chrono::milliseconds(500);

  [[nodiscard]] bool answers_within(Duration limit) const {
    return !has_failed_ && (open_.empty() || Clock::now() - *open_.begin() <= limit);
  }

  mutable std::mutex mutex_;
  std::multiset<Time> open_;  ///< When each unanswered question was asked.
  bool has_failed_ = true;
  bool was_slow_ = false;
  std::array<Duration, 5> latest_times_{};
  std::size_t answers_ = 0;
  Time failed_at_{};
};

}  // namespace kvferry::detail::store

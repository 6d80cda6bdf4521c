// The threads that call a tier for lookups, and go on when a lookup stops waiting.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <list>
#include <thread>

#include "store/index/locked_state.hpp"

namespace kvferry::detail::store {

/// Each task gets a thread of its own, so that one that hangs holds up no other.
class TierThreads {
 public:
  /// Runs with the store's lock, and unlocks for its I/O.
  using Task = std::function<void(StateLock&)>;

  /// `state` must outlive the threads. The destructor waits for them.
  TierThreads(LockedState& state, const char* name, std::size_t limit)
      : state_(&state), name_(name), limit_(limit) {}

  /// Returns false if `limit` tasks are running, or the system has no thread left. The end of a
  /// task is followed by `Signal::io_ended`.
  bool try_start(const StateLock& lock, Task task);
  [[nodiscard]] bool are_all_busy(const StateLock&) const { return tasks_ == limit_; }

 private:
  struct Running {
    std::atomic<bool> unlocked{false};
    std::jthread thread;
  };

  LockedState* state_;
  const char* name_;
  std::size_t limit_;
  std::size_t tasks_ = 0;
  std::list<Running> threads_;
};

}  // namespace kvferry::detail::store

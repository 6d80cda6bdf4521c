#pragma once

#include <atomic>

#include "runtime/clock.hpp"

namespace kvferry::detail {

/// Wakes one thread that polls while busy and sleeps while idle. `ring` makes a system call only if
/// that thread is asleep.
class Doorbell {
 public:
  Doorbell();
  ~Doorbell();
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  Doorbell(Doorbell&&) = delete;
  Doorbell& operator=(Doorbell&&) = delete;

  /// May be called from any thread.
  void ring() noexcept;
  /// Returns whether the doorbell rang since the last call, and resets it.
  bool consume_ring() noexcept { return rung_.load() && rung_.exchange(false); }
  /// Sleeps until the doorbell rings, `descriptor` is readable or `deadline` passes.
  void sleep(int descriptor, Time deadline) noexcept;

 private:
  int event_fd_;
  std::atomic<bool> rung_{false};
  std::atomic<bool> sleeping_{false};
};

}  // namespace kvferry::detail

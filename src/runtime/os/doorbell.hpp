#pragma once

#include <atomic>

#include "runtime/clock.hpp"

namespace kvferry::detail {

/// Wakes one thread that polls while it is busy and sleeps while it is not. Ringing costs a system
/// call only when that thread sleeps.
class Doorbell {
 public:
  Doorbell();
  ~Doorbell();
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  Doorbell(Doorbell&&) = delete;
  Doorbell& operator=(Doorbell&&) = delete;

  /// From any thread.
  void ring() noexcept;
  /// Whether it rang since the last call.
  bool answer() noexcept { return rung_.load() && rung_.exchange(false); }
  /// Sleeps until it rings, `descriptor` is readable or `deadline` passes.
  void sleep(int descriptor, Time deadline) noexcept;

 private:
  int event_fd_;
  std::atomic<bool> rung_{false};
  std::atomic<bool> sleeping_{false};
};

}  // namespace kvferry::detail

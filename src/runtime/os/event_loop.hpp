#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/clock.hpp"
#include "runtime/os/doorbell.hpp"
#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail {

/// Calls functions when descriptors are ready and when timers are due. The loop has no thread: its
/// owner calls `poll`, and between calls may sleep on `descriptor` until `deadline`. Only `post` is
/// thread-safe. A callback may add or remove any subscription, including its own.
class EventLoop {
 public:
  using Callback = std::function<void()>;
  /// A watch or a timer lasts as long as this object, which must not outlive the loop.
  using Subscription = std::shared_ptr<void>;

  enum class Interest : std::uint8_t { input, input_and_output };

  /// `post` rings `doorbell`.
  explicit EventLoop(Doorbell& doorbell);

  /// Calls `on_ready` in each `poll` while the descriptor is ready or has failed. A descriptor has
  /// at most one watch, which must end before the descriptor is closed.
  [[nodiscard]] Subscription watch(int descriptor, Callback on_ready);
  void set_interest(int descriptor, Interest interest);
  /// Calls `on_time` once.
  [[nodiscard]] Subscription at(Time time, Callback on_time);
  /// Calls `work` in a later `poll`, after the input that has arrived by now has been handled.
  void post(Callback work);

  /// Runs what is due without blocking, and returns whether there was any input or posted work.
  bool poll();
  [[nodiscard]] int descriptor() const { return epoll_.get(); }
  [[nodiscard]] Time deadline() const;

 private:
  struct Watch {
    std::uint32_t serial = 0;  ///< Tells this watch from an earlier one of the same descriptor.
    std::shared_ptr<Callback> on_ready;
  };

  void control(int operation, int descriptor, std::uint32_t serial, Interest interest);
  void run_timers();

  Doorbell* doorbell_;
  UniqueFd epoll_;
  std::unordered_map<int, Watch> watches_;
  std::uint32_t last_watch_ = 0;
  std::map<std::pair<Time, std::uint64_t>, Callback> timers_;
  std::uint64_t last_timer_ = 0;
  std::mutex mutex_;  ///< Guards `posted_`.
  std::vector<Callback> posted_;
  std::atomic<bool> has_posted_{false};
};

}  // namespace kvferry::detail

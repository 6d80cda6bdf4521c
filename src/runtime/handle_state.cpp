#include "runtime/handle_state.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "kvferry/handle.hpp"
#include "runtime/require.hpp"

namespace kvferry {
namespace detail {

void HandleState::finish(Stats stats, std::optional<Error> error, std::string meta) {
  meta_ = std::move(meta);
  stats_ = std::move(stats);
  error_ = std::move(error);
  const std::scoped_lock lock(mutex_);
  done_.store(true, std::memory_order_release);
  finished_.notify_all();
  for (const auto& notify : std::exchange(done_callbacks_, {})) notify();
}

void HandleState::wake_waiters() {
  const std::scoped_lock lock(mutex_);
  ++wakeups_;
  finished_.notify_all();
}

void HandleState::when_done(std::function<void()> notify) {
  if (!done()) {
    require_own_process();
    const std::scoped_lock lock(mutex_);
    if (!done()) {
      done_callbacks_.push_back(std::move(notify));
      return;
    }
  }
  notify();
}

void HandleState::require_own_process() const {
  require(!fork_guard_.forked(), "a handle cannot be used after a fork: its work is the parent's");
}

bool HandleState::wait_until(Time deadline) {
  if (done()) return true;
  require_own_process();
  ++waiters_;
  spin_and_sleep_until(deadline);
  --waiters_;
  return done();
}

void HandleState::spin_and_sleep_until(Time deadline) {
  while (true) {
    const Time spin_end = std::min(deadline, Clock::now() + spin_);
    while (!done() && Clock::now() < spin_end) std::this_thread::yield();
    if (done()) return;
    std::unique_lock lock(mutex_);
    const std::uint64_t seen = wakeups_;
    finished_.wait_until(lock, deadline, [&] { return done() || wakeups_ != seen; });
    if (Clock::now() >= deadline) return;
  }
}

void HandleState::cancel(ErrorCode cause) const {
  if (done()) return;
  require_own_process();
  cancel_(cause);
}

void HandleState::ready(const ReadyOptions& options) const {
  require(ready_ != nullptr, "ready() is only for a send that was started as not ready");
  if (done()) return;
  require_own_process();
  ready_(options);
}

}  // namespace detail

bool Handle::done() const { return state_->done(); }
std::optional<Error> Handle::error() const { return done() ? state_->error() : std::nullopt; }
Stats Handle::stats() const { return done() ? state_->stats() : Stats{}; }
std::string Handle::meta() const { return done() ? state_->meta() : std::string(); }
void Handle::ready(const ReadyOptions& options) const { state_->ready(options); }
void Handle::cancel() const { state_->cancel(ErrorCode::cancelled); }

bool Handle::done_within(Seconds timeout) const {
  return state_->wait_until(detail::Clock::now() + detail::to_duration(timeout, "timeout"));
}

bool Handle::layer_done(int layer) const {
  if (done()) return !state_->error();
  return state_->progress() != nullptr && state_->progress()->reached(layer);
}

std::optional<double> Handle::progress() const {
  if (done()) return state_->error() ? std::nullopt : std::optional(1.0);
  return state_->progress() == nullptr ? std::nullopt : state_->progress()->share_done();
}

void Handle::wait_layer(int layer, Stream stream) const {
  while (!wait_layer_within(layer, stream, detail::kMaxDuration)) {
  }
}

bool Handle::wait_layer_within(int layer, Stream stream, Seconds timeout) const {
  using namespace detail;
  const Time deadline = Clock::now() + to_duration(timeout, "timeout");
  const LayerProgress* progress = state_->progress();
  while (!done()) {
    if (progress != nullptr && progress->enqueue_wait(stream, layer)) return true;
    const Time now = Clock::now();
    if (now >= deadline) return false;
    state_->wait_until(progress == nullptr ? deadline : now + std::chrono::microseconds(20));
  }
  wait();
  return true;
}

// A timeout that the caller computed from a deadline may be negative. Treat it as expired, not as a
// bad argument: throwing early would let the caller free blocks that are still in use.
void Handle::wait(std::optional<Seconds> timeout) const {
  if (timeout && !done_within(timeout->count() > 0 ? *timeout : Seconds(0))) {
    state_->cancel(ErrorCode::timeout);
  }
  state_->wait_until(detail::kNever);
  if (const auto& error = state_->error()) throw Error(*error);
}

}  // namespace kvferry

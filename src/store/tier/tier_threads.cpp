#include "store/tier/tier_threads.hpp"

#include <utility>

#include "runtime/os/thread.hpp"

namespace kvferry::detail::store {

bool TierThreads::try_start(const StateLock&, Task task) {
  threads_.remove_if([](const Running& each) { return each.unlocked.load(); });
  if (tasks_ == limit_) return false;
  Running& running = threads_.emplace_back();
  try {
    running.thread = start_thread(name_, [this, &running, task = std::move(task)] {
      {
        StateLock lock(*state_);
        task(lock);
        --tasks_;
        lock.notify(Signal::io_ended);
      }
      running.unlocked = true;
    });
  } catch (const Error&) {
    threads_.pop_back();
    return false;
  }
  ++tasks_;
  return true;
}

}  // namespace kvferry::detail::store

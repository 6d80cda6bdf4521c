#pragma once

#include <condition_variable>
#include <mutex>

#include "kvferry/store.hpp"
#include "store/index/page_index.hpp"
#include "store/schema/host_pool.hpp"

namespace kvferry::detail::store {

using Lock = std::unique_lock<std::mutex>;

/// Releases a lock for as long as it lives.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(&lock) { lock.unlock(); }
  ~Unlocked() { lock_->lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  Unlocked(Unlocked&&) = delete;
  Unlocked& operator=(Unlocked&&) = delete;

 private:
  Lock* lock_;
};

/// A store's state, and the one lock that guards it. Nobody holds that during I/O or a copy.
struct LockedState {
  LockedState(std::int64_t page_tokens, std::uint64_t host_bytes, bool tiered)
      : pool(host_bytes), index(page_tokens, host_bytes, tiered) {}

  const HostPool pool;
  std::mutex mutex;
  std::condition_variable changed;  ///< A page is no longer busy, or is to be saved.
  PageIndex index;
  StoreStats stats;
};

}  // namespace kvferry::detail::store

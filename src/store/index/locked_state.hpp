// The store's one lock, and the state that can be reached only through that lock.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "kvferry/store.hpp"
#include "store/index/page_index.hpp"

namespace kvferry::detail::store {

/// A store's index and counters, with their mutex. The only way in is to construct a StateLock.
class LockedState {
 public:
  LockedState(std::int64_t page_tokens, std::uint64_t pool_bytes, bool tiered)
      : index_(page_tokens, pool_bytes, tiered) {}

 private:
  friend class StateLock;

  std::mutex mutex_;
  std::condition_variable changed_;
  PageIndex index_;
  StoreStats stats_;
};

/// Holds the store's lock, and gives access to the state. The lock is never held during I/O or a
/// copy.
///
/// Other classes whose members this lock guards take a StateLock in each method, as proof that the
/// caller has the lock. Where a method "may unlock", other threads can change the index meanwhile:
/// only pages that are held, or have I/O in progress, are sure to survive the call.
class StateLock {
 public:
  explicit StateLock(LockedState& state) : state_(&state), lock_(state.mutex_) {}

  [[nodiscard]] PageIndex& index() { return state_->index_; }
  [[nodiscard]] StoreStats& stats() { return state_->stats_; }

  /// Unlocks until the next `notify_all`. Wake-ups may be spurious.
  void wait() { state_->changed_.wait(lock_); }
  /// Unlocks until `done()`, which is called with the lock held.
  template <typename Predicate>
  void wait_until(const Predicate& done) {
    state_->changed_.wait(lock_, done);
  }
  /// Call when a page's I/O has ended, or when there is work for the PageSaver's thread.
  void notify_all() { state_->changed_.notify_all(); }

  /// `PageIndex::drop_holds`, which also wakes the PageSaver's thread if pages wait to be saved.
  void drop_holds(const PageChain& chain) {
    index().drop_holds(chain);
    if (index().save_queue.size() > 0) notify_all();
  }

 private:
  friend class UnlockScope;

  LockedState* state_;
  std::unique_lock<std::mutex> lock_;
};

/// Unlocks a StateLock for one scope, for I/O. The StateLock must not be used within that scope.
class UnlockScope {
 public:
  explicit UnlockScope(StateLock& lock) : lock_(&lock.lock_) { lock_->unlock(); }
  ~UnlockScope() { lock_->lock(); }
  UnlockScope(const UnlockScope&) = delete;
  UnlockScope& operator=(const UnlockScope&) = delete;
  UnlockScope(UnlockScope&&) = delete;
  UnlockScope& operator=(UnlockScope&&) = delete;

 private:
  std::unique_lock<std::mutex>* lock_;
};

}  // namespace kvferry::detail::store

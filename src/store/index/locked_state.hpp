// The store's one lock, and the state that can be reached only through that lock.
#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "store/index/page_index.hpp"

namespace kvferry::detail::store {

/// What a thread can wait for.
enum class Signal : std::uint8_t {
  io_ended,         ///< A call to a tier has returned.
  work_for_disk,    ///< For the PageSaver's thread.
  work_for_cluster  ///< For the PageSharer's thread.
};

/// A store's index with its mutex. The only way in is to construct a StateLock.
class LockedState {
 public:
  explicit LockedState(const IndexOptions& options) : index_(options) {}

 private:
  friend class StateLock;

  std::mutex mutex_;
  std::array<std::condition_variable, 3> signals_;
  PageIndex index_;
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
  [[nodiscard]] StoreStats& stats() { return state_->index_.stats; }

  /// Unlocks until the signal or the deadline. Wake-ups may be spurious.
  void wait(Signal signal, Time deadline) { condition(signal).wait_until(lock_, deadline); }
  /// Unlocks until `done()`, which is called with the lock held, or until the deadline. Returns
  /// `done()`.
  template <typename Predicate>
  bool wait(Signal signal, Time deadline, const Predicate& done) {
    return condition(signal).wait_until(lock_, deadline, done);
  }
  void notify(Signal signal) { condition(signal).notify_all(); }

  /// `PageIndex::drop_holds`, which also wakes the threads for which pages wait.
  void drop_holds(const PageChain& chain) {
    index().drop_holds(chain);
    if (index().save_queue.oldest() != nullptr) notify(Signal::work_for_disk);
    if (index().share_queue.oldest() != nullptr) notify(Signal::work_for_cluster);
  }

 private:
  friend class UnlockScope;

  std::condition_variable& condition(Signal signal) {
    return state_->signals_.at(static_cast<std::size_t>(signal));
  }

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

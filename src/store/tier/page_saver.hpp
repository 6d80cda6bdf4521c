// Saves pages from the pool to the tier.
#pragma once

#include <cstdint>
#include <thread>
#include <vector>

#include "store/index/locked_state.hpp"
#include "store/schema/host_pool.hpp"
#include "store/tier/tier_records.hpp"

namespace kvferry::detail::store {

/// A thread saves the pages in `PageIndex::save_queue` as soon as they are put, so that eviction
/// seldom waits and a crash loses little. Eviction and `flush` also save, on their callers'
/// threads.
class PageSaver {
 public:
  /// All three arguments must outlive the saver.
  PageSaver(LockedState& state, const HostPool& pool, TierRecords& records)
      : state_(&state), pool_(&pool), records_(&records) {}
  /// Saves the pages that are still queued, and joins the thread.
  ~PageSaver();
  PageSaver(const PageSaver&) = delete;
  PageSaver& operator=(const PageSaver&) = delete;
  PageSaver(PageSaver&&) = delete;
  PageSaver& operator=(PageSaver&&) = delete;

  /// Starts the thread. Call once, after recovery, and only in a store that has a tier.
  void start();

  /// Tries to write a record for each part of `page` that lacks one. If the page already has I/O in
  /// progress, only waits for a change, and the caller must look at the index again. May unlock.
  void save(StateLock& lock, Page& page);
  /// Implements `StoreService::flush`. May unlock.
  std::uint64_t flush(StateLock& lock, std::uint64_t pages);

 private:
  void run();

  LockedState* state_;
  const HostPool* pool_;
  TierRecords* records_;
  std::vector<const Page*> in_progress_;  ///< The pages that any thread is saving now.
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace kvferry::detail::store

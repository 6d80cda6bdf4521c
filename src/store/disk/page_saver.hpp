// Saves pages from the pool to the disk.
#pragma once

#include <cstdint>
#include <thread>

#include "store/disk/disk_records.hpp"
#include "store/index/locked_state.hpp"
#include "store/schema/host_pool.hpp"

namespace kvferry::detail::store {

/// A thread saves the pages in `PageIndex::save_queue` as soon as they are put, so that a crash
/// loses little. It is the only thread that writes or erases records.
class PageSaver {
 public:
  /// Construct it after recovery. All three arguments must outlive the saver.
  PageSaver(LockedState& state, const HostPool& pool, DiskRecords& records);
  /// Saves the pages that are still queued, and joins the thread.
  ~PageSaver();
  PageSaver(const PageSaver&) = delete;
  PageSaver& operator=(const PageSaver&) = delete;
  PageSaver(PageSaver&&) = delete;
  PageSaver& operator=(PageSaver&&) = delete;

  /// Whether all pages that were queued up to `mark` have had their turn.
  [[nodiscard]] bool has_saved(StateLock& lock, Time mark) const;
  /// Call after a purge. `has_erased` then tells when its records are gone, even one that is being
  /// written now.
  void ask_for_erasures(StateLock& lock);
  [[nodiscard]] bool has_erased(const StateLock&) const {
    return erasures_done_ == erasures_asked_;
  }

 private:
  void run();
  void save_batch(StateLock& lock);

  LockedState* state_;
  const HostPool* pool_;
  DiskRecords* records_;
  Time saving_since_ = kNever;  ///< When the batch in progress was queued.
  std::uint64_t erasures_asked_ = 0;
  std::uint64_t erasures_done_ = 0;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace kvferry::detail::store

// Writes and erases the disk's records, and keeps their total size within the disk's capacity.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "store/disk/local_tier.hpp"
#include "store/index/locked_state.hpp"
#include "store/tier/page_batch.hpp"

namespace kvferry::detail::store {

/// Owns the disk tier, and keeps `StoreStats::disk_bytes_in_use` up to date.
///
/// A record goes in two steps, because erasing is I/O. It is *dropped* under the store's lock, and
/// from then on the index does not know of it. It is *erased* later, without the lock.
class DiskRecords {
 public:
  DiskRecords(std::unique_ptr<LocalTier> tier, std::uint64_t capacity)
      : tier_(std::move(tier)), capacity_(capacity) {}

  /// For scans and reads. Writes and erasures must go through this class.
  [[nodiscard]] LocalTier& tier() const { return *tier_; }
  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }
  void continue_after(const StateLock&, std::uint64_t id) { last_id_ = id; }

  /// Writes a record of each part, sets the parts' statuses, and drops older pages' records to make
  /// room. Parts that have not begun within `turn` stay `not_tried`. May unlock.
  void write(StateLock& lock, const HostPool& pool, std::span<OutgoingPart> parts, Duration turn);

  /// Drops the records of the least recently used pages until at most `bytes` are in use. Returns
  /// false if that would take the records of `newest`, of a newer page or of a held page.
  static bool shrink_to(StateLock& lock, std::uint64_t bytes, const Page* newest);
  /// Tells the disk which records have been dropped or used. May unlock.
  void apply_drops_and_uses(StateLock& lock);

 private:
  /// Writes those of `parts` that have the status `retried`, with at most `limit` bytes in use.
  void write_within(StateLock& lock, const HostPool& pool, std::span<OutgoingPart> parts,
                    TierStatus retried, std::uint64_t limit, Duration turn);

  std::unique_ptr<LocalTier> tier_;
  std::uint64_t capacity_;
  std::uint64_t last_id_ = 0;
};

/// Counts a call to the disk that has failed.
void count_disk_failure(StoreStats& stats, TierStatus status);

}  // namespace kvferry::detail::store

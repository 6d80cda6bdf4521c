// Writes and erases the tier's records, and keeps their total size within the tier's capacity.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <shared_mutex>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "store/index/locked_state.hpp"
#include "store/tier/tier.hpp"

namespace kvferry::detail::store {

/// Owns the tier, and keeps `StoreStats::disk_bytes_in_use` up to date.
///
/// A record goes in two steps, because erasing is I/O. It is *dropped* under the store's lock, and
/// from then on the index does not know of it. It is *erased* later, without the lock.
class TierRecords {
 public:
  /// `tier` is null in a store without a tier. No part then has a record.
  TierRecords(std::unique_ptr<Tier> tier, std::uint64_t capacity)
      : tier_(std::move(tier)), capacity_(capacity) {}

  [[nodiscard]] bool has_tier() const { return tier_ != nullptr; }
  /// For scans and reads. Writes and erasures must go through this class.
  [[nodiscard]] Tier& tier() const { return *tier_; }
  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }

  /// Writes a record of `part`, whose bytes are `data`, and drops older pages' records to make
  /// room. Returns whether that succeeded. May unlock, so `page` must be marked as having I/O.
  bool write(StateLock& lock, const Page& page, Part& part, std::span<const std::byte> data);

  /// Drops the part's record, if there is one. The caller must then refresh the part's page.
  void drop(StateLock& lock, Part& part);
  /// Drops a record that belongs to no part.
  void drop_orphan(const StateLock&, std::uint64_t id) { dropped_.push_back(id); }
  /// Drops the records of the least recently used pages until at most `bytes` are in use. Returns
  /// false if that would take the records of `newest`, of a newer page or of a held page.
  bool shrink_to(StateLock& lock, std::uint64_t bytes, const Page* newest);

  [[nodiscard]] bool has_dropped(const StateLock&) const { return !dropped_.empty(); }
  /// Erases the records that have been dropped. May unlock.
  void erase_dropped(StateLock& lock);
  /// Drops and erases all records of `pages`, which must be purged and held. May unlock.
  void erase_purged(StateLock& lock, std::span<Page* const> pages);

 private:
  Tier::Record erase_dropped_and_write(StateLock& lock, std::string_view label,
                                       std::span<const std::byte> data, bool exclusive);

  std::unique_ptr<Tier> tier_;
  std::uint64_t capacity_;
  std::vector<std::uint64_t> dropped_;  ///< The ids of records that are still to be erased.
  std::shared_mutex write_mutex_;       ///< Never held together with the store's lock.
};

/// Counts a call to the tier that did not return `ok`.
void count_tier_failure(StoreStats& stats, Tier::Status status);

}  // namespace kvferry::detail::store

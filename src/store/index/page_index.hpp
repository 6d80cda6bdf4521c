// The store's index: its pages, their room in the pool, and the order of eviction.
#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include "store/index/event_log.hpp"
#include "store/index/page_table.hpp"
#include "store/index/slot_allocator.hpp"

namespace kvferry::detail::store {

/// The cluster evicts for itself, so a page in use is offered to it again after this long. That
/// also keeps the page recent there.
constexpr Duration kShareAgainAfter = std::chrono::seconds(5);
/// With a cluster, each part is followed by room for its object's checksum.
constexpr std::uint64_t kTrailerBytes = sizeof(std::uint64_t);

struct IndexOptions {
  std::int64_t page_tokens = 0;
  std::uint64_t pool_bytes = 0;
  bool has_disk = false;
  bool has_cluster = false;
};

/// Takes no lock and does no I/O. A store reaches its index through a StateLock.
///
/// Whoever holds a page also holds all earlier pages of its request, and drops the holds from the
/// last page to the first. In both LRU lists a page is therefore older than the pages before it,
/// so eviction shortens a prefix from its end and leaves no gap.
class PageIndex {
 public:
  explicit PageIndex(const IndexOptions& options);

  /// Holds the pages of the first `count` keys, and adds an empty page for each that is missing.
  PageChain add_and_hold(const InternedModel* model, const PageKeys& keys, std::size_t count);
  /// Adds one hold to each page, which keeps the page from being evicted or erased.
  void hold(const PageChain& chain);
  /// Removes one hold from each page. A page with no hold left becomes the most recently used, or
  /// is erased if it is empty or purged.
  void drop_holds(const PageChain& chain);

  /// Keeps the page and its filled parts in place while a tier uses them, and does not count as a
  /// use of the page. `end_io` may erase the page.
  static void begin_io(Page& page) { ++page.io_count; }
  void end_io(Page& page);

  [[nodiscard]] std::uint64_t slots_for(const PartShape& shape) const {
    const std::uint64_t bytes = shape.bytes + (options_.has_cluster ? kTrailerBytes : 0);
    return (bytes + slot_bytes_ - 1) / slot_bytes_;
  }
  [[nodiscard]] std::uint64_t slots() const { return slots_; }
  [[nodiscard]] std::uint64_t free_slots() const { return slots_ - slots_in_use_; }
  [[nodiscard]] std::uint64_t bytes_in_use() const { return slots_in_use_ * slot_bytes_; }
  /// Returns the first slot of room for a part, or nothing if no free run is long enough.
  std::optional<std::uint32_t> allocate(const PartShape& shape);
  void deallocate(const PartShape& shape, std::uint32_t slot);
  /// Evicts the least recently used page that no tier is using, even if it still waits for one.
  /// Returns false if there is no such page.
  bool evict_oldest();

  /// Call after any change to a part. Updates the counts, and removes the part if it has no
  /// reserved row or is nowhere. The page must be held or have I/O.
  void refresh_part(Page& page, Part& part);
  /// Refreshes all parts, and erases the page if it then has no parts, holds or I/O.
  void refresh_page(Page& page);
  /// Call when the page has new cells in the pool.
  void queue_for_tiers(Page& page);
  void queue_for_disk(Page& page);
  /// Moves the part's record, if it has one, to `dropped_records`. Refresh the part afterwards.
  void drop_record(Part& part);

  Interner interner;
  PageTable pages;
  EventLog events;
  StoreStats stats;
  PageList<&Page::pool_lru_hook> pool_lru;  ///< Unheld pages with a part in the pool.
  PageList<&Page::disk_lru_hook> disk_lru;  ///< Unheld pages, whether saved yet or not.
  PageQueue<&Page::save_queue_hook, &Page::save_queued_at> save_queue;
  PageQueue<&Page::share_queue_hook, &Page::share_queued_at> share_queue;
  std::vector<std::uint64_t> dropped_records;  ///< The disk has yet to erase these.
  std::vector<std::uint64_t> used_records;     ///< The disk has yet to note that these were used.

 private:
  void count(Page& page, const Part& part, std::int32_t sign) const;
  void update_tiers(Page& page);
  void note_use(const PageChain& chain);
  /// Call when the page's last hold or I/O has ended.
  void on_unheld(Page& page);
  /// Frees the pool memory of a page that has no hold or I/O. Parts with no record are lost.
  void evict(Page& page);
  void erase_if_empty(Page& page);

  IndexOptions options_;
  std::uint64_t slot_bytes_;
  std::uint64_t slots_;
  std::uint64_t slots_in_use_ = 0;
  SlotAllocator allocator_;
};

}  // namespace kvferry::detail::store

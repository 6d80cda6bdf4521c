// The store's index: its pages, their room in the pool, and the order of eviction.
#pragma once

#include <cstdint>

#include "store/index/page_table.hpp"
#include "store/index/slot_allocator.hpp"

namespace kvferry::detail::store {

/// Takes no lock and does no I/O. A store reaches its index through a StateLock.
///
/// Whoever holds a page also holds all earlier pages of its request, and drops the holds from the
/// last page to the first. In both LRU lists a page is therefore older than the pages before it,
/// so eviction shortens a prefix from its end and never leaves a gap.
class PageIndex {
 public:
  PageIndex(std::int64_t page_tokens, std::uint64_t pool_bytes, bool tiered);

  /// Holds the pages of the first `count` keys, and adds an empty page for each that is missing.
  PageChain add_and_hold(const InternedModel* model, const PageKeys& keys, std::size_t count);
  /// Adds one hold to each page, which keeps the page from being evicted or erased.
  void hold(const PageChain& chain);
  /// Removes one hold from each page. A page with no hold left becomes the most recently used, or
  /// is erased if it is empty or purged.
  void drop_holds(const PageChain& chain);

  [[nodiscard]] std::uint64_t slots_for(const PartShape& shape) const {
    return (shape.bytes + slot_bytes_ - 1) / slot_bytes_;
  }
  [[nodiscard]] std::uint64_t slots() const { return slots_; }
  [[nodiscard]] std::uint64_t free_slots() const { return slots_ - slots_in_use_; }
  [[nodiscard]] bool tiered() const { return tiered_; }
  [[nodiscard]] std::uint64_t bytes_in_use() const { return slots_in_use_ * slot_bytes_; }
  /// Returns the first slot of room for a part, or nothing if no free run is long enough.
  std::optional<std::uint32_t> allocate(const PartShape& shape);
  void deallocate(const PartShape& shape, std::uint32_t slot);

  /// Call after any change to a page's parts. Recomputes the page's signature and counts, and
  /// removes parts that have no reserved row or are in neither the pool nor the tier. Erases the
  /// page itself if it then has no parts, holds or I/O.
  void refresh_page(Page& page);
  /// Frees the pool memory of a page that is not held. Parts that have no record are lost.
  void evict(Page& page);

  Interner interner;
  PageTable pages;
  PageList<&Page::pool_lru_hook> pool_lru;      ///< Unheld pages with a part in the pool.
  PageList<&Page::tier_lru_hook> tier_lru;      ///< Unheld pages, whether saved yet or not.
  PageList<&Page::save_queue_hook> save_queue;  ///< Pages that were put and wait to be saved.

 private:
  void erase_if_empty(Page& page);

  bool tiered_;
  std::uint64_t slot_bytes_;
  std::uint64_t slots_;
  std::uint64_t slots_in_use_ = 0;
  SlotAllocator allocator_;
};

}  // namespace kvferry::detail::store

#pragma once

#include <cstdint>

#include "store/index/page_table.hpp"
#include "store/index/slot_allocator.hpp"

namespace kvferry::detail::store {

/// Which pages there are, where their parts lie, and which go first. No lock and no I/O.
///
/// Whoever holds a page holds all before it, and lets go of them from last to first. So in both
/// lists a page is older than those before it, and eviction keeps prefixes whole.
class PageIndex {
 public:
  PageIndex(std::int64_t page_tokens, std::uint64_t pool_bytes, bool tiered);

  /// Holds the pages of the first `count` keys, and makes those that are not there.
  PageChain add_and_hold(const InternedModel* model, const PageKeys& keys, std::size_t count);
  void hold(const PageChain& chain);
  void drop_holds(const PageChain& chain);

  [[nodiscard]] std::uint64_t slots_for(const PartShape& shape) const {
    return (shape.bytes + slot_bytes_ - 1) / slot_bytes_;
  }
  [[nodiscard]] std::uint64_t slots() const { return slots_; }
  [[nodiscard]] std::uint64_t free_slots() const { return slots_ - slots_in_use_; }
  [[nodiscard]] bool tiered() const { return tiered_; }
  [[nodiscard]] std::uint64_t bytes_in_use() const { return slots_in_use_ * slot_bytes_; }
  std::optional<std::uint32_t> allocate(const PartShape& shape);
  void deallocate(const PartShape& shape, std::uint32_t slot);

  /// Follows any change to a page's parts. It drops those that are nowhere or have nothing, and
  /// then the page itself if that is empty and unused.
  void refresh_page(Page& page);
  /// Takes an unused page's parts out of the pool.
  void evict(Page& page);

  Interner interner;
  PageTable pages;
  PageList<&Page::pool_lru_hook> pool_lru;  ///< Those that are not held.
  PageList<&Page::tier_lru_hook> tier_lru;  ///< Those that are not held, whether saved yet or not.
  PageList<&Page::save_queue_hook> save_queue;

 private:
  void erase_if_empty(Page& page);

  bool tiered_;
  std::uint64_t slot_bytes_;
  std::uint64_t slots_;
  std::uint64_t slots_in_use_ = 0;
  SlotAllocator allocator_;
};

}  // namespace kvferry::detail::store

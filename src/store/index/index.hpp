#pragma once

#include <cstdint>

#include "store/index/free_space.hpp"
#include "store/index/page_table.hpp"

namespace kvferry::detail::store {

/// Which pages there are, where their parts lie, and which go first. No lock and no I/O.
///
/// Whoever holds a page holds all before it, and lets go of them from last to first. So in both
/// lists a page is older than those before it, and eviction keeps prefixes whole.
class Index {
 public:
  Index(std::int64_t page_tokens, std::uint64_t pool_bytes, bool tiered);

  /// Holds the pages of the first `count` keys, and makes those that are not there.
  Chain hold_all(const Model* model, const PageKeys& keys, std::size_t count);
  void hold(const Chain& chain);
  void let_go(const Chain& chain);

  [[nodiscard]] std::uint64_t slots_for(const Shape& shape) const {
    return (shape.bytes + slot_bytes_ - 1) / slot_bytes_;
  }
  [[nodiscard]] std::uint64_t slots() const { return slots_; }
  [[nodiscard]] std::uint64_t free_slots() const { return slots_ - slots_in_use_; }
  [[nodiscard]] bool tiered() const { return tiered_; }
  [[nodiscard]] std::uint64_t bytes_in_use() const { return slots_in_use_ * slot_bytes_; }
  std::optional<std::uint32_t> allocate(const Shape& shape);
  void deallocate(const Shape& shape, std::uint32_t slot);

  /// Follows any change to a page's parts. It drops those that are nowhere or have nothing, and
  /// then the page itself if that is empty and unused.
  void settle(Page& page);
  /// Takes an unused page's parts out of the pool.
  void evict(Page& page);

  Catalogue catalogue;
  PageTable pages;
  PageList<&Page::host> in_pool;   ///< Those that are not held.
  PageList<&Page::disk> for_tier;  ///< Those that are not held, whether saved yet or not.
  PageList<&Page::dirty> to_save;

 private:
  void erase_if_empty(Page& page);

  bool tiered_;
  std::uint64_t slot_bytes_;
  std::uint64_t slots_;
  std::uint64_t slots_in_use_ = 0;
  FreeSpace free_;
};

}  // namespace kvferry::detail::store

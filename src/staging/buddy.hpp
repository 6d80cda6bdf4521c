#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace kvferry::detail {

/// Allocates aligned power-of-two ranges of [0, capacity), lowest address first, and merges freed
/// neighbours. The allocator deals only in offsets, and uses no heap after construction.
class BuddyAllocator {
 public:
  /// `granule` is the smallest range, and a power of two. `capacity` is any multiple of `granule`.
  BuddyAllocator(std::uint64_t capacity, std::uint64_t granule);

  /// The offset of a range of at least `bytes`, or nothing while none is free.
  std::optional<std::uint64_t> allocate(std::uint64_t bytes);
  /// Throws unless `offset` is allocated.
  void free(std::uint64_t offset);

  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }
  [[nodiscard]] std::uint64_t in_use() const { return in_use_; }
  [[nodiscard]] std::uint64_t largest_free() const;

 private:
  void update_ancestors(std::size_t node, unsigned order);

  std::uint64_t capacity_;
  std::uint64_t granule_;
  std::uint64_t in_use_ = 0;
  std::size_t leaves_;
  /// A binary tree whose root is at index 1. Each node holds 1 + the order of the largest free
  /// range in its subtree, or 0 if nothing is free. A range of order k has 2^k granules.
  std::vector<std::uint8_t> free_;
  /// For each granule, 1 + the order of the allocation that starts there, or 0.
  std::vector<std::uint8_t> allocated_;
};

}  // namespace kvferry::detail

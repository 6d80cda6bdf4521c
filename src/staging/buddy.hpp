#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace kvferry::detail {

/// Hands out aligned power-of-two ranges of [0, capacity), lowest address first, and merges them
/// again when they come back. It only counts: it owns no memory, and allocates none once made.
class BuddyAllocator {
 public:
  /// `granule`, a power of two, is the smallest range; `capacity` is any multiple of it.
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
  /// A binary tree from index 1. Each node has 1 + the order of the largest free range below it,
  /// or 0; a range of order k has 2^k granules.
  std::vector<std::uint8_t> free_;
  /// For each granule, 1 + the order of the allocation that starts there, or 0.
  std::vector<std::uint8_t> allocated_;
};

}  // namespace kvferry::detail

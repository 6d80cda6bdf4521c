#include "staging/buddy.hpp"

#include <algorithm>
#include <bit>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

std::size_t count_leaves(std::uint64_t capacity, std::uint64_t granule) {
  require(std::has_single_bit(granule), "the granule is ", granule, " B; expected a power of two");
  require(capacity > 0 && capacity % granule == 0, "the capacity is ", capacity,
          " B; expected a multiple of ", granule);
  return std::bit_ceil(capacity / granule);
}

std::uint8_t merged(std::uint8_t left, std::uint8_t right, unsigned child_order) {
  const bool both_whole = left == child_order + 1 && right == child_order + 1;
  return both_whole ? static_cast<std::uint8_t>(left + 1) : std::max(left, right);
}

}  // namespace

// Leaves past the capacity are never free, so no range ever merges with them.
BuddyAllocator::BuddyAllocator(std::uint64_t capacity, std::uint64_t granule)
    : capacity_(capacity),
      granule_(granule),
      leaves_(count_leaves(capacity, granule)),
      free_(2 * leaves_),
      allocated_(capacity / granule) {
  std::fill_n(free_.begin() + static_cast<std::ptrdiff_t>(leaves_), allocated_.size(), 1);
  unsigned order = 0;
  for (std::size_t level = leaves_ / 2; level > 0; level /= 2, ++order) {
    for (std::size_t node = level; node < 2 * level; ++node) {
      free_[node] = merged(free_[2 * node], free_[2 * node + 1], order);
    }
  }
}

std::optional<std::uint64_t> BuddyAllocator::allocate(std::uint64_t bytes) {
  require(bytes > 0, "a region of 0 B was asked for; expected 1 B or more");
  if (bytes > largest_free()) return std::nullopt;
  const auto order = static_cast<unsigned>(std::bit_width((bytes - 1) / granule_));
  const std::size_t level = leaves_ >> order;
  std::size_t node = 1;
  while (node < level) node = free_[2 * node] > order ? 2 * node : 2 * node + 1;
  const std::size_t leaf = (node - level) << order;
  free_[node] = 0;
  allocated_[leaf] = static_cast<std::uint8_t>(order + 1);
  in_use_ += granule_ << order;
  update_ancestors(node, order);
  return leaf * granule_;
}

void BuddyAllocator::free(std::uint64_t offset) {
  const std::size_t leaf = offset / granule_;
  require(offset < capacity_ && offset % granule_ == 0 && allocated_[leaf] != 0,
          "no region is allocated at offset ", offset, "; was it freed twice?");
  const unsigned order = allocated_[leaf] - 1U;
  const std::size_t node = (leaves_ + leaf) >> order;
  free_[node] = allocated_[leaf];
  allocated_[leaf] = 0;
  in_use_ -= granule_ << order;
  update_ancestors(node, order);
}

std::uint64_t BuddyAllocator::largest_free() const {
  return free_[1] == 0 ? 0 : granule_ << (free_[1] - 1U);
}

void BuddyAllocator::update_ancestors(std::size_t node, unsigned order) {
  for (node /= 2; node > 0; node /= 2, ++order) {
    free_[node] = merged(free_[2 * node], free_[2 * node + 1], order);
  }
}

}  // namespace kvferry::detail

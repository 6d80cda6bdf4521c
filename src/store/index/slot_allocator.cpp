#include "store/index/slot_allocator.hpp"

#include <iterator>

namespace kvferry::detail::store {

SlotAllocator::Runs::iterator SlotAllocator::remove(Runs::iterator run) {
  by_count_.erase({run->second, run->first});
  return by_first_.erase(run);
}

std::optional<std::uint32_t> SlotAllocator::allocate(std::uint64_t count) {
  const auto best = by_count_.lower_bound({count, 0});
  if (best == by_count_.end()) return std::nullopt;
  const auto [size, first] = *best;
  remove(by_first_.find(first));
  deallocate(first + static_cast<std::uint32_t>(count), static_cast<std::uint32_t>(size - count));
  return first;
}

void SlotAllocator::deallocate(std::uint32_t first, std::uint32_t count) {
  if (count == 0) return;
  auto after = by_first_.lower_bound(first);
  if (after != by_first_.end() && after->first == first + count) {
    count += after->second;
    after = remove(after);
  }
  if (after != by_first_.begin()) {
    if (const auto before = std::prev(after); before->first + before->second == first) {
      first = before->first;
      count += before->second;
      remove(before);
    }
  }
  by_first_.emplace(first, count);
  by_count_.emplace(count, first);
}

}  // namespace kvferry::detail::store

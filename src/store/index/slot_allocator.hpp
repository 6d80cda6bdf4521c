#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace kvferry::detail::store {

/// Hands out runs of a pool's slots: the best fit, and of equals the lowest. Unlike the arena's
/// buddy allocator it rounds to no power of two, which would waste up to half of a store.
class SlotAllocator {
 public:
  explicit SlotAllocator(std::uint32_t slots) { deallocate(0, slots); }

  std::optional<std::uint32_t> allocate(std::uint64_t count);
  void deallocate(std::uint32_t first, std::uint32_t count);

 private:
  using Runs = std::map<std::uint32_t, std::uint32_t>;

  Runs::iterator remove(Runs::iterator run);

  Runs by_first_;
  std::set<std::pair<std::uint64_t, std::uint32_t>> by_count_;
};

}  // namespace kvferry::detail::store

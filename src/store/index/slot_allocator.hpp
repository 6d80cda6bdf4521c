// Allocates the pool's slots.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace kvferry::detail::store {

/// A best-fit allocator of runs of consecutive slots; of equal fits it takes the lowest. A buddy
/// allocator like the arena's would round to powers of two, and so waste up to half of a store.
class SlotAllocator {
 public:
  explicit SlotAllocator(std::uint32_t slots) { deallocate(0, slots); }

  /// Returns the run's first slot, or nothing if no free run is long enough.
  std::optional<std::uint32_t> allocate(std::uint64_t count);
  void deallocate(std::uint32_t first, std::uint32_t count);

 private:
  using Runs = std::map<std::uint32_t, std::uint32_t>;

  Runs::iterator remove(Runs::iterator run);

  Runs by_first_;  ///< The free runs: first slot to length.
  std::set<std::pair<std::uint64_t, std::uint32_t>> by_count_;  ///< The same, as (length, first).
};

}  // namespace kvferry::detail::store

// Mapping another rank's cache on the same host, for the direct path.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "layout/cache_data.hpp"

namespace kvferry::detail {

/// Where one layer's base lies.
struct Place {
  std::uint32_t allocation = 0;
  std::uint64_t offset = 0;
};

/// What another agent needs to map a cache. It holds handles and offsets, never an address.
struct Export {
  std::uint64_t process = 0;  ///< Random, and different in each process; 0 if nothing is shared.
  std::uint64_t cache = 0;
  std::string obstacle;  ///< Why no other process can map it, or empty.
  std::string gpu;       ///< Its UUID.
  std::vector<std::string> allocations;
  std::vector<std::vector<Place>> places;  ///< By plane and layer.
};

auto fields(Like<Place> auto& x) { return std::tie(x.allocation, x.offset); }
auto fields(Like<Export> auto& x) {
  return std::tie(x.process, x.cache, x.obstacle, x.gpu, x.allocations, x.places);
}

/// Never fails: what cannot be shared says why.
Export export_cache(const CachePtr& cache);
Export withheld_cache(std::string reason);

/// A peer's cache, readable here.
struct Mapping {
  std::weak_ptr<const CacheData> cache;
  /// Holds the mapped memory. Null for a cache of this process, which must be free to die.
  CachePtr owner;
};

/// Maps it so that `reader` can read it, or throws the reason why not.
Mapping import_cache(const CacheData& described, const Export& exported, Device reader);

}  // namespace kvferry::detail

// Matches the planes and layers of a hot cache with those of its host cache. Pure.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "kvferry/hot_cache.hpp"
#include "layout/cache_data.hpp"
#include "sparse/calls.hpp"

namespace kvferry::detail::sparse {

struct Pairing {
  /// One plane of one layer.
  struct Part {
    std::size_t host_plane = 0;
    std::size_t host_layer = 0;  ///< The layer's index among the host plane's layers.
    std::size_t target = 0;
  };

  struct Layer {
    std::size_t selection = 0;
    int leader = 0;  ///< The lowest layer with the same selection; `fetch` must name that layer.
    std::vector<Part> parts;
  };

  /// Throws unless the caches and the options fit together.
  Pairing(const CacheData& host, const CacheData& hot, const HotCacheOptions& options);

  std::uint32_t seats = 0;
  std::map<int, Layer> layers;
  /// Their pointers are left for `HotRows` to set. Each selection owns the next `target_count`
  /// elements of `targets`.
  std::vector<SelectionState> selections;
  std::vector<CopyTarget> targets;
};

}  // namespace kvferry::detail::sparse

// How the rows of a hot cache pair up with those of its host cache. Pure.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "kvferry/hot_cache.hpp"
#include "layout/cache_data.hpp"
#include "sparse/work.hpp"

namespace kvferry::detail::sparse {

struct Pairing {
  /// One plane of one layer.
  struct Part {
    std::size_t host_plane = 0;
    std::size_t host_layer = 0;  ///< Its position among the plane's.
    std::size_t target = 0;
  };

  struct Layer {
    std::size_t selection = 0;
    int leader = 0;  ///< The layer to fetch by.
    std::vector<Part> parts;
  };

  /// Throws unless the caches and the options fit together.
  Pairing(const CacheData& host, const CacheData& hot, const HotCacheOptions& options);

  std::uint32_t seats = 0;
  std::map<int, Layer> layers;
  /// Their pointers are unset. Each has the next `target_count` targets.
  std::vector<SelectionState> selections;
  std::vector<CopyTarget> targets;
};

}  // namespace kvferry::detail::sparse

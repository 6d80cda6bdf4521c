// Mapping another rank's cache on the same host, for the direct path.
#pragma once

#include <memory>

#include "layout/cache_data.hpp"
#include "transport/ipc/export.hpp"

namespace kvferry::detail {

/// A peer's cache, readable here.
struct Mapping {
  std::weak_ptr<const CacheData> cache;
  /// Holds the mapped memory. Null for a cache of this process, which must be free to die.
  CachePtr owner;
};

/// Maps it so that `reader` can read it, or throws the reason why not. If the export has a lender,
/// this waits for that process.
Mapping import_cache(const CacheData& described, const Export& exported, Device reader);

}  // namespace kvferry::detail

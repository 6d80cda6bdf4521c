// The receiver's side of the direct path: maps the cache of another rank on the same host.
#pragma once

#include <memory>

#include "layout/cache_data.hpp"
#include "transport/ipc/cache_export.hpp"

namespace kvferry::detail {

/// A peer's cache that this process can read.
struct CacheMapping {
  std::weak_ptr<const CacheData> cache;
  /// Keeps the memory mapped. Null for a cache of this process, whose life a mapping must not
  /// extend.
  CachePtr owner;
};

/// Throws if `reader` certainly cannot read the memory of a GPU of `host`.
void require_reachable(const std::string& gpu_uuid, const std::string& host, Device reader);

/// Maps the cache so that `reader` can read it, or throws an error that says why not. If the export
/// names an FdServer, this call blocks on the exporting process.
CacheMapping import_cache(const CacheData& described, const CacheExport& exported, Device reader);

}  // namespace kvferry::detail

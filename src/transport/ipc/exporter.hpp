#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "layout/cache_data.hpp"
#include "runtime/gpu.hpp"
#include "transport/ipc/cache_export.hpp"
#include "transport/ipc/fd_server.hpp"

namespace kvferry::detail {

/// The sender's side of the direct path: makes an agent's caches mappable by peers. Each cache is
/// exported once, and the export is kept.
class Exporter {
 public:
  /// If `share` is false, every export holds only a refusal.
  explicit Exporter(bool share) : share_(share) {}

  /// A cache that cannot be shared is no error: the export's `refusal` then says why.
  std::shared_ptr<const CacheExport> export_of(const CachePtr& cache);

 private:
  struct ExportEntry {
    std::weak_ptr<const CacheData> cache;
    std::shared_ptr<const CacheExport> exported;
    std::vector<gpu::Allocation> segments;
  };

  CacheExport make_export(const CachePtr& cache, std::vector<gpu::Allocation>& segments);
  UniqueFd open_segment(std::uint64_t cache, std::uint64_t segment);

  bool share_;
  std::mutex mutex_;  ///< Guards `exports_` against the FdServer's thread, which only reads.
  std::map<std::uint64_t, ExportEntry> exports_;
  std::optional<FdServer> fd_server_;
};

}  // namespace kvferry::detail

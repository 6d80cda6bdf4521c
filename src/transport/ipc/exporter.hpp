#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "layout/cache_data.hpp"
#include "runtime/gpu.hpp"
#include "transport/ipc/export.hpp"
#include "transport/ipc/fd_server.hpp"

namespace kvferry::detail {

/// Makes an agent's caches available for the direct path, each once.
class Exporter {
 public:
  /// Unless `share`, its exports only say that they are withheld.
  explicit Exporter(bool share) : share_(share) {}

  /// Never fails: what cannot be shared says why.
  std::shared_ptr<const Export> export_of(const CachePtr& cache);

 private:
  struct Exported {
    std::weak_ptr<const CacheData> cache;
    std::shared_ptr<const Export> exported;
    std::vector<gpu::Allocation> segments;
  };

  Export make_export(const CachePtr& cache, std::vector<gpu::Allocation>& segments);
  UniqueFd supply(std::uint64_t cache, std::uint64_t segment);

  bool share_;
  std::mutex mutex_;  ///< For the lender's thread, which only reads.
  std::map<std::uint64_t, Exported> exports_;
  std::optional<FdServer> fd_server_;
};

}  // namespace kvferry::detail

// One store: the components that all its clients share, put together.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "store/cluster/cluster_search.hpp"
#include "store/cluster/page_sharer.hpp"
#include "store/disk/page_saver.hpp"
#include "store/service/lease_table.hpp"
#include "store/service/page_promoter.hpp"

namespace kvferry::detail::store {

/// All that a store has for its disk.
struct DiskSide {
  /// Recovers the index from what earlier runs left.
  DiskSide(LockedState& state, const HostPool& pool, std::unique_ptr<LocalTier> tier,
           std::uint64_t capacity);

  DiskRecords records;
  std::optional<PageSaver> saver;  ///< Empty only during recovery.
};

/// All that a store has for its cluster.
struct ClusterSide {
  ClusterSide(LockedState& state, const HostPool& pool, std::shared_ptr<ObjectStore> objects)
      : tier(std::move(objects), pool),
        catalogs(tier),
        search(state, tier, catalogs),
        sharer(state, pool, tier, catalogs) {}

  ClusterTier tier;
  FormCatalogs catalogs;
  ClusterSearch search;
  PageSharer sharer;
};

/// Owns a store's pool, index, leases and tiers. Each client reaches it through a LocalService.
class StoreCore {
 public:
  /// Checks the options, and opens the tiers that they name.
  explicit StoreCore(const StoreOptions& options);
  /// Uses the given tier in place of `options.disk_path`. Null means no disk.
  StoreCore(const StoreOptions& options, std::unique_ptr<LocalTier> disk);

  /// Takes the store's lock, and ends the leases that have expired. Every call to the store starts
  /// here, so no caller can see an expired lease, and no timer is needed.
  [[nodiscard]] StateLock lock();
  [[nodiscard]] StoreStats stats();

  /// Random, so that a hit from another store, or from before a restart, is recognized.
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] std::int64_t page_tokens() const { return page_tokens_; }
  [[nodiscard]] Duration put_timeout() const { return put_timeout_; }
  [[nodiscard]] const HostPool& pool() const { return pool_; }

  // These four need a StateLock in each call that touches their state.
  [[nodiscard]] LeaseTable& leases() { return leases_; }
  [[nodiscard]] PagePromoter& promoter() { return promoter_; }
  /// Null if the store has none.
  [[nodiscard]] PageSaver* saver() { return disk_ && disk_->saver ? &*disk_->saver : nullptr; }
  [[nodiscard]] ClusterSide* cluster() { return cluster_.get(); }

 private:
  // Members have threads that use earlier ones, so their order matters.
  std::uint64_t id_;
  std::int64_t page_tokens_;
  Duration put_timeout_;
  HostPool pool_;
  LockedState state_;
  std::unique_ptr<DiskSide> disk_;
  std::unique_ptr<ClusterSide> cluster_;
  PagePromoter promoter_;
  LeaseTable leases_;
};

}  // namespace kvferry::detail::store

// One store: the components that all its clients share, put together.
#pragma once

#include <cstdint>
#include <memory>

#include "store/index/locked_state.hpp"
#include "store/schema/host_pool.hpp"
#include "store/service/lease_table.hpp"
#include "store/tier/page_promoter.hpp"
#include "store/tier/page_saver.hpp"
#include "store/tier/tier_records.hpp"

namespace kvferry::detail::store {

/// Owns a store's pool, index, leases and tier. Each client reaches it through a LocalService.
class StoreCore {
 public:
  /// Checks the options, and opens and recovers the disk tier if they name one.
  explicit StoreCore(const StoreOptions& options);
  /// Uses the given tier in place of `options.disk_path`. Null means no tier.
  StoreCore(const StoreOptions& options, std::unique_ptr<Tier> tier);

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
  [[nodiscard]] TierRecords& records() { return records_; }
  [[nodiscard]] PageSaver& saver() { return saver_; }
  [[nodiscard]] PagePromoter& promoter() { return promoter_; }

 private:
  std::uint64_t id_;
  std::int64_t page_tokens_;
  Duration put_timeout_;
  HostPool pool_;
  LockedState state_;
  TierRecords records_;
  PageSaver saver_;  ///< Its thread uses the three members above, so it must come after them.
  PagePromoter promoter_;
  LeaseTable leases_;
};

}  // namespace kvferry::detail::store

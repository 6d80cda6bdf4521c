#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "store/index/locked_state.hpp"
#include "store/tier/tiering.hpp"

namespace kvferry::detail::store {

struct HitLease {
  PageChain pages;
  const InternedModel* model = nullptr;
  const void* owner = nullptr;
  Time deadline;
};

/// What all clients of a store share. Its leases are guarded by the ledger's lock.
class StoreCore {
 public:
  explicit StoreCore(const StoreOptions& options);
  /// With a tier of the caller's, or none.
  StoreCore(const StoreOptions& options, std::unique_ptr<Tier> tier);

  /// Takes the lock, and ends the leases whose time is up. So no timer is needed: nothing could
  /// tell a lease that has expired from one that has yet to be noticed.
  Lock lock();
  [[nodiscard]] StoreStats stats();

  /// Its pages are held already.
  std::uint64_t add_lease(HitLease lease);
  [[nodiscard]] const HitLease* find_lease(std::uint64_t number) const;
  void end_lease(std::uint64_t number);
  void end_leases_of(const void* owner);
  void drop_holds(const PageChain& chain);

  const std::uint64_t id;  ///< Random, so that a hit is not taken for another store's.
  const Duration put_timeout;
  LockedState locked_state;
  Tiering tiering;

 private:
  std::map<std::uint64_t, HitLease> leases_;
  std::set<std::pair<Time, std::uint64_t>> deadlines_;
  std::uint64_t last_lease_ = 0;
};

}  // namespace kvferry::detail::store

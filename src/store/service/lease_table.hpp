// Leases: a lookup's promise that the pages of its hit stay in the pool.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <utility>

#include "store/index/locked_state.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

struct HitLease {
  PageChain pages;  ///< The lease has one hold on each.
  const InternedModel* model = nullptr;
  const StoreService* owner = nullptr;  ///< The client that made the lookup.
  Time deadline;
};

/// The open leases of all clients. Every lease ends in `end_lease`, for one of three reasons:
///
///   - a client releases the hit: `LocalService::release`;
///   - its ttl runs out: `end_expired_leases`, which `StoreCore::lock` calls;
///   - its owner closes or dies: `end_leases_of`, which `~LocalService` calls.
///
/// A restore has holds of its own, so it may outlast the lease that it began under.
class LeaseTable {
 public:
  /// Takes over the caller's holds on `lease.pages`. Returns the lease's id, which is never 0.
  std::uint64_t add(const StateLock& lock, HitLease lease);
  /// Returns null if the lease has ended.
  [[nodiscard]] const HitLease* find(const StateLock& lock, std::uint64_t id) const;
  [[nodiscard]] std::size_t size(const StateLock&) const { return leases_.size(); }

  /// Drops the lease's holds, so that its pages can be evicted. Does nothing if it has ended.
  void end_lease(StateLock& lock, std::uint64_t id);
  void end_expired_leases(StateLock& lock);
  void end_leases_of(StateLock& lock, const StoreService* owner);

 private:
  std::map<std::uint64_t, HitLease> leases_;
  std::set<std::pair<Time, std::uint64_t>> by_deadline_;
  std::uint64_t last_id_ = 0;
};

}  // namespace kvferry::detail::store

#include "store/service/lease_table.hpp"

#include <vector>

namespace kvferry::detail::store {

std::uint64_t LeaseTable::add(const StateLock&, HitLease lease) {
  by_deadline_.emplace(lease.deadline, ++last_id_);
  leases_.emplace(last_id_, std::move(lease));
  return last_id_;
}

const HitLease* LeaseTable::find(const StateLock&, std::uint64_t id) const {
  const auto found = leases_.find(id);
  return found == leases_.end() ? nullptr : &found->second;
}

void LeaseTable::end_lease(StateLock& lock, std::uint64_t id) {
  const auto ended = leases_.extract(id);
  if (!ended) return;
  by_deadline_.erase({ended.mapped().deadline, id});
  lock.drop_holds(ended.mapped().pages);
}

void LeaseTable::end_expired_leases(StateLock& lock) {
  while (!by_deadline_.empty() && by_deadline_.begin()->first <= Clock::now()) {
    end_lease(lock, by_deadline_.begin()->second);
    ++lock.stats().expired_leases;
  }
}

void LeaseTable::end_leases_of(StateLock& lock, const StoreService* owner) {
  std::vector<std::uint64_t> ids;
  for (const auto& [id, lease] : leases_) {
    if (lease.owner == owner) ids.push_back(id);
  }
  for (const std::uint64_t id : ids) end_lease(lock, id);
}

}  // namespace kvferry::detail::store

// Promotion: reads the parts that a lookup needs from the tier back into the pool.
#pragma once

#include <cstddef>
#include <span>

#include "store/index/locked_state.hpp"
#include "store/index/plane_demand.hpp"
#include "store/schema/host_pool.hpp"
#include "store/tier/page_saver.hpp"
#include "store/tier/tier_records.hpp"

namespace kvferry::detail::store {

/// Promotes for one lookup at a time, so that ranks that ask for the same pages read them once.
class PagePromoter {
 public:
  /// All three arguments must outlive the promoter.
  PagePromoter(const HostPool& pool, TierRecords& records, PageSaver& saver)
      : pool_(&pool), records_(&records), saver_(&saver) {}

  /// Brings the longest possible hit within `chain`, whose pages must be held, into the pool. Cuts
  /// `chain` to that hit, and drops the holds on the pages that were cut off. May unlock.
  void promote(StateLock& lock, PageChain& chain, std::span<const PlaneDemand> demands);

 private:
  /// One attempt. Returns the number of pages to which the hit must be cut before the next.
  std::size_t load_parts(StateLock& lock, std::span<Page* const> prefix,
                         std::span<const PlaneDemand> demands);

  const HostPool* pool_;
  TierRecords* records_;
  PageSaver* saver_;
  bool promoting_ = false;
};

}  // namespace kvferry::detail::store

// Promotion: brings the parts that a lookup needs from the disk and the cluster into the pool.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>

#include "store/index/hit_search.hpp"
#include "store/service/part_reader.hpp"

namespace kvferry::detail::store {

/// How many of a hit's pages had parts that were not in the pool, by the farthest place of those.
struct PromotedPages {
  std::size_t from_disk = 0;
  std::size_t from_cluster = 0;
};

/// Lookups promote side by side. A part that several of them need is read once.
class PagePromoter {
 public:
  /// A tier that the store lacks is null. All arguments must outlive the promoter.
  PagePromoter(LockedState& state, const HostPool& pool, Tier* disk, Tier* cluster);

  /// Brings the longest possible hit within `chain`, whose pages must be held, into the pool, as
  /// far as it can by the deadline. Cuts `chain` to that hit, and drops the holds on the pages that
  /// were cut off. May unlock.
  PromotedPages promote(StateLock& lock, PageChain& chain, std::span<const PlaneDemand> demands,
                        Place farthest, Time deadline);

 private:
  /// One attempt. Returns the number of pages to which the hit must be cut before the next.
  std::size_t load_parts(StateLock& lock, std::span<Page* const> prefix,
                         std::span<const AbsentPart> absent, Time deadline);

  std::map<Place, PartReader> readers_;
};

}  // namespace kvferry::detail::store

// Asks the cluster for the parts that a lookup lacks on this host.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "store/cluster/form_catalog.hpp"
#include "store/index/plane_demand.hpp"
#include "store/tier/tier_threads.hpp"

namespace kvferry::detail::store {

/// A search asks first about the first page that this host lacks, and only if that is there about
/// all others. So a miss is one question, or two if the catalog has to be read.
class ClusterSearch {
 public:
  /// All three arguments must outlive the search.
  ClusterSearch(LockedState& state, ClusterTier& tier, FormCatalogs& catalogs);

  /// `chain` is this host's pages of `keys`, and must be held. Adds the parts that the cluster has
  /// to the index as `only_in_cluster`, and their pages to `chain`, held too. Gives up at the
  /// deadline, halfway to it if the hit needs the disk, or when the cluster is not prompt. May
  /// unlock.
  void extend(StateLock& lock, const InternedModel* model, const PageKeys& keys,
              std::span<const PlaneDemand> demands, PageChain& chain, Time deadline);

 private:
  ClusterTier* tier_;
  FormCatalogs* catalogs_;
  TierThreads threads_;
};

}  // namespace kvferry::detail::store

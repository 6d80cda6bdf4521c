// Sends pages from the pool to the cluster.
#pragma once

#include <condition_variable>
#include <thread>

#include "store/cluster/form_catalog.hpp"
#include "store/tier/page_batch.hpp"

namespace kvferry::detail::store {

/// A thread sends those parts of the pages in `PageIndex::share_queue` that the cluster lacks.
/// While the cluster is unreachable, the pages stay queued until they are evicted.
class PageSharer {
 public:
  /// All arguments must outlive the sharer.
  PageSharer(LockedState& state, const HostPool& pool, ClusterTier& tier, FormCatalogs& catalogs);
  /// Waits only for the batch in progress.
  ~PageSharer();
  PageSharer(const PageSharer&) = delete;
  PageSharer& operator=(const PageSharer&) = delete;
  PageSharer(PageSharer&&) = delete;
  PageSharer& operator=(PageSharer&&) = delete;

  /// Whether all pages that were queued up to `mark` have had their turn, or cannot have it now.
  [[nodiscard]] bool has_shared(StateLock& lock, Time mark) const;
  /// Has the model's objects removed. Until then, this host does not look for them in the cluster.
  void ask_for_purge(StateLock& lock, const InternedModel* model);
  [[nodiscard]] bool has_purged(const StateLock& lock) const;

 private:
  void run();
  /// Carries out purges, and lists again the forms that the cluster has lost.
  void maintain_catalogs(StateLock& lock);
  void share_batch(StateLock& lock);
  /// Sets the status of each part that the cluster has or was sent. May unlock.
  void send_missing(StateLock& lock, std::span<OutgoingPart> parts);

  LockedState* state_;
  const HostPool* pool_;
  ClusterTier* tier_;
  FormCatalogs* catalogs_;
  Time sharing_since_ = kNever;  ///< When the batch in progress was queued.
  bool purge_asked_ = false;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace kvferry::detail::store

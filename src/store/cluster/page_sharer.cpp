#include "store/cluster/page_sharer.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <set>
#include <vector>

#include "runtime/os/thread.hpp"
#include "store/cluster/object_names.hpp"

namespace kvferry::detail::store {
namespace {

constexpr auto kMaintenancePeriod = std::chrono::seconds(1);
constexpr auto kPauseIfUnreachable = std::chrono::milliseconds(100);
constexpr int kNiceness = 10;
constexpr int kPublishAttempts = 4;
constexpr auto kPublishPause = std::chrono::milliseconds(10);

/// The part at the start of a window has only its last rows, and will get no more. Any other part
/// that lacks rows stays on this host until it has them: each set of rows would be a further form
/// for all lookups to ask about.
bool is_complete(const Part& part, const Interner& interner) {
  if (part.filled.full()) return true;
  if (!interner.has_window(part.shape->plane)) return false;
  const std::vector<Range> rows = part.filled.ranges();
  return rows.size() == 1 && rows[0].stop == part.shape->rows;
}

/// Several hosts may write the catalog's next entry at once, so a first attempt can fail.
bool publish_with_retries(StateLock& lock, FormCatalog& catalog) {
  for (int attempt = 1; !catalog.publish(lock); ++attempt) {
    if (attempt == kPublishAttempts || catalog.is_unreadable(lock)) return false;
    const UnlockScope unlocked(lock);
    std::this_thread::sleep_for(attempt * kPublishPause);
  }
  return true;
}

}  // namespace

PageSharer::PageSharer(LockedState& state, const HostPool& pool, ClusterTier& tier,
                       FormCatalogs& catalogs)
    : state_(&state),
      pool_(&pool),
      tier_(&tier),
      catalogs_(&catalogs),
      thread_(start_thread("kvferry-share", [this] { run(); })) {}

PageSharer::~PageSharer() {
  StateLock lock(*state_);
  stopping_ = true;
  lock.notify(Signal::work_for_cluster);
}

void PageSharer::run() {
  // No put or lookup waits for this thread, and Mooncake spins in it for as long as a slow transfer
  // takes.
  setpriority(PRIO_PROCESS, static_cast<id_t>(gettid()), getpriority(PRIO_PROCESS, 0) + kNiceness);
  StateLock lock(*state_);
  const auto has_pages = [&] { return lock.index().share_queue.oldest() != nullptr; };
  for (Time maintain_at{}; !stopping_;) {
    if (!tier_->health().is_reachable()) {
      // Not a wait for the signal, which every put and lookup would then give.
      const UnlockScope unlocked(lock);
      std::this_thread::sleep_for(kPauseIfUnreachable);
    } else if (std::exchange(purge_asked_, false) || Clock::now() >= maintain_at) {
      maintain_catalogs(lock);
      maintain_at = Clock::now() + kMaintenancePeriod;
    } else if (has_pages()) {
      share_batch(lock);
    } else {
      lock.wait(Signal::work_for_cluster, maintain_at);
    }
  }
}

void PageSharer::maintain_catalogs(StateLock& lock) {
  for (auto& [model, catalog] : catalogs_->all(lock)) {
    if (!tier_->health().is_reachable()) return;
    if (const std::uint64_t asked = catalog.purges_asked; asked > catalog.purges_done) {
      bool erased = false;
      {
        const UnlockScope unlocked(lock);
        erased = tier_->erase(catalog.prefix());
      }
      if (erased) catalog.purges_done = asked;
      catalog.mark_stale(lock);
      lock.notify(Signal::io_ended);
    }
    if (model->usage.host_pages > 0) catalog.publish(lock);
  }
}

void PageSharer::share_batch(StateLock& lock) {
  PageIndex& index = lock.index();
  const Time now = Clock::now();
  PageBatch batch(index.share_queue, pool_->bytes(), [&](const Part& part) {
    return part.shared_at < now - kShareAgainAfter && is_complete(part, index.interner);
  });
  sharing_since_ = batch.queued_at();
  // A put that ends meanwhile clears a part's time again.
  for (const OutgoingPart& part : batch.parts) part.part->shared_at = now;
  for (Page* page : batch.pages) page->offered_at = now;
  send_missing(lock, batch.parts);
  std::set<Page*> unshared;
  for (const OutgoingPart& part : batch.parts) {
    if (part.status == TierStatus::ok) continue;
    part.part->shared_at = part.page->offered_at = {};
    if (part.status != TierStatus::not_tried) unshared.insert(part.page);
  }
  lock.stats().unshared_pages += unshared.size();
  batch.end(index, index.share_queue);
  sharing_since_ = kNever;
  lock.notify(Signal::io_ended);
}

void PageSharer::send_missing(StateLock& lock, std::span<OutgoingPart> parts) {
  // Names are made without the lock, which leaves only each distinct form's digest to make with it.
  std::vector<FormCatalog*> catalogs;
  std::set<std::pair<FormCatalog*, const PartShape*>> added;
  for (const OutgoingPart& part : parts) {
    FormCatalog* catalog = catalogs.emplace_back(&catalogs_->of(lock, part.page->model));
    if (!part.form.rows.full() || added.emplace(catalog, part.form.shape).second)
      catalog->add(lock, part.form);
  }
  for (FormCatalog* catalog : std::set(catalogs.begin(), catalogs.end())) {
    if (!publish_with_retries(lock, *catalog) && !tier_->health().is_reachable()) return;
  }
  std::uint64_t sent_bytes = 0;
  std::uint64_t errors = 0;
  {
    const UnlockScope unlocked(lock);
    std::vector<TierObject> asked;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const Page& page = *parts[i].page;
      asked.push_back({.name = page_prefix(catalogs[i]->prefix(), page.position, page.key) +
                               form_digest(parts[i].form)});
    }
    tier_->find(asked, kNever, Asker::background);
    std::list<PartBytes> sources;
    std::vector<OutgoingPart*> missing;
    std::vector<TierObject> sent;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (asked[i].status == TierStatus::unreachable) continue;
      parts[i].status = TierStatus::ok;
      if (asked[i].status == TierStatus::ok && !tier_->is_known_damaged(asked[i].name)) continue;
      missing.push_back(&parts[i]);
      sent.push_back({.name = std::move(asked[i].name),
                      .data = sources.emplace_back(*pool_, parts[i].slot, parts[i].form).data()});
    }
    tier_->write(sent, kNever);
    for (std::size_t i = 0; i < sent.size(); ++i) {
      missing[i]->status = sent[i].status;
      if (sent[i].status == TierStatus::ok) sent_bytes += sent[i].data.size();
      if (sent[i].status != TierStatus::ok) ++errors;
    }
  }
  lock.stats().cluster_sent_bytes += sent_bytes;
  lock.stats().cluster_errors += errors;
}

bool PageSharer::has_shared(StateLock& lock, Time mark) const {
  return std::min(sharing_since_, lock.index().share_queue.waiting_since()) > mark ||
         !tier_->health().is_reachable();
}

void PageSharer::ask_for_purge(StateLock& lock, const InternedModel* model) {
  ++catalogs_->of(lock, model).purges_asked;
  purge_asked_ = true;
  lock.notify(Signal::work_for_cluster);
}

bool PageSharer::has_purged(const StateLock& lock) const {
  return std::ranges::all_of(catalogs_->all(lock), [](const auto& each) {
    return each.second.purges_done == each.second.purges_asked;
  });
}

}  // namespace kvferry::detail::store

#include "store/service/local_service.hpp"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <utility>

#include "store/index/hit_search.hpp"
#include "store/index/restore_plan.hpp"
#include "store/schema/checks.hpp"
#include "store/schema/keys.hpp"

namespace kvferry::detail::store {
namespace {

constexpr auto kShortWait = std::chrono::milliseconds(50);

/// The number of pages that have any of the tokens before `stop`.
std::size_t pages_through(std::int64_t stop, std::int64_t page_tokens) {
  return static_cast<std::size_t>((stop + page_tokens - 1) / page_tokens);
}

PageChain first_of(const PageChain& chain, std::size_t count) {
  return {chain.begin(), chain.begin() + static_cast<std::ptrdiff_t>(count)};
}

/// Evicts as needed. Returns false if no room can be made.
bool reserve_page(PageIndex& index, WriteReservation& reservation, Page& page) {
  while (!reservation.add(page, page.position)) {
    if (!reservation.split_finer() && !index.evict_oldest()) return false;
  }
  return true;
}

void intern_planes(Interner& interner, std::span<const CacheSpec> specs) {
  for (const CacheSpec& spec : specs) {
    for (const PlaneSpec& plane : spec.planes) {
      const PlaneKind* kind = interner.intern(PlaneKind::of(plane));
      if (plane.window > 0) interner.note_window(kind);
    }
  }
}

}  // namespace

LocalService::LocalService(std::shared_ptr<StoreCore> core) : core_(std::move(core)) {
  StateLock lock = core_->lock();
  ++lock.stats().clients;
}

LocalService::~LocalService() {  // NOLINT(bugprone-exception-escape): only if memory runs out.
  StateLock lock = core_->lock();
  for (const auto& [ticket, grant] : open_grants_) close_grant(lock, grant, {});
  core_->leases().end_leases_of(lock, this);
  --lock.stats().clients;
}

PageChain LocalService::find_pages(StateLock& lock, std::span<const CacheSpec> specs,
                                   const PageKeys& keys) const {
  require_storable(specs, page_tokens());
  require_page_tokens(keys, page_tokens());
  return lock.index().pages.find(lock.index().interner.find(specs[0].model), keys, keys.size());
}

std::int64_t LocalService::peek(std::span<const CacheSpec> specs, const PageKeys& keys) {
  StateLock lock = core_->lock();
  const PageChain chain = find_pages(lock, specs, keys);
  return static_cast<std::int64_t>(
             longest_hit(chain, demands_of(specs, lock.index().interner), Place::disk)) *
         page_tokens();
}

Hit LocalService::lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl,
                         double timeout) {
  require(ttl > 0, "ttl is ", ttl, " s; expected more than 0");
  const Time deadline = Clock::now() + to_duration(Seconds(timeout), "timeout");
  StateLock lock = core_->lock();
  PageIndex& index = lock.index();
  PageChain chain = find_pages(lock, specs, keys);
  ClusterSide* cluster = core_->cluster();
  if (cluster != nullptr) intern_planes(index.interner, specs);
  const std::vector<PlaneDemand> demands = demands_of(specs, index.interner);
  // The cluster may have the state or the window that this host's later pages lack.
  chain.resize(cluster != nullptr ? unanchored_prefix(chain, demands)
                                  : longest_hit(chain, demands));
  index.hold(chain);
  if (cluster != nullptr)
    cluster->search.extend(lock, index.interner.intern(specs[0].model), keys, demands, chain,
                           deadline);
  PromotedPages promoted;
  const auto has_absent_parts = [](Page* page) {
    return page != nullptr && page->absent_parts > 0;
  };
  // Another lookup may have left parts in the index that only the cluster has.
  const bool asks_cluster = cluster != nullptr && cluster->tier.health().is_prompt();
  if (cluster != nullptr || std::ranges::any_of(chain, has_absent_parts))
    promoted = core_->promoter().promote(lock, chain, demands,
                                         asks_cluster ? Place::cluster : Place::disk, deadline);
  Hit hit{.tokens = std::ssize(chain) * page_tokens(),
          .store = core_->id(),
          .disk_tokens = static_cast<std::int64_t>(promoted.from_disk) * page_tokens(),
          .cluster_tokens = static_cast<std::int64_t>(promoted.from_cluster) * page_tokens()};
  StoreStats& stats = lock.stats();
  ++stats.lookups;
  stats.lookup_tokens += keys.size() * static_cast<std::uint64_t>(page_tokens());
  stats.hit_tokens += static_cast<std::uint64_t>(hit.tokens);
  stats.cluster_hit_tokens += static_cast<std::uint64_t>(hit.cluster_tokens);
  if (chain.empty()) return hit;
  hit.lease =
      core_->leases().add(lock, {.pages = std::move(chain),
                                 .model = lock.index().interner.find(specs[0].model),
                                 .owner = this,
                                 .deadline = Clock::now() + to_duration(Seconds(ttl), "ttl")});
  return hit;
}

void LocalService::release(const Hit& hit) {
  StateLock lock = core_->lock();
  if (hit.store == core_->id()) core_->leases().end_lease(lock, hit.lease);
}

PoolGrant LocalService::begin_put(const SpanSelection& selection, const PageKeys& keys) {
  require_valid_put(selection, keys, page_tokens(), pool().bytes());
  StateLock lock = core_->lock();
  Interner& interner = lock.index().interner;
  intern_planes(interner, {&selection.spec, 1});
  const std::vector<PlaneDemand> demands = demands_of({&selection.spec, 1}, interner);
  PageChain chain = lock.index().add_and_hold(
      interner.intern(selection.spec.model), keys,
      std::min(keys.size(), pages_through(selection.tokens.stop, page_tokens())));
  WriteReservation reservation(lock.index(), demands, selection,
                               Clock::now() - core_->put_timeout());
  const std::size_t wanted = chain.size();
  for (std::size_t next = 0; next < chain.size();) {
    if (reserve_page(lock.index(), reservation, *chain[next])) {
      ++next;
    } else {
      // No room. Give up the put's last page and retry: what other ranks put there is of no use
      // without the earlier pages, and can now be evicted.
      lock.drop_holds({chain.back()});
      chain.pop_back();
    }
  }
  const std::uint64_t dropped = wanted - chain.size();
  lock.stats().dropped_pages += dropped;
  return {.ticket = open_grant(
              lock, {.pages = std::move(chain), .writes = std::move(reservation.writes)}),
          .extents = std::move(reservation.extents),
          .dropped_pages = dropped};
}

PoolGrant LocalService::begin_restore(const SpanSelection& selection, const Hit& hit) {
  require_storable({&selection.spec, 1}, page_tokens());
  require(hit.store == core_->id(), "the hit is of another store, or of this one before a restart");
  StateLock lock = core_->lock();
  const HitLease* lease = core_->leases().find(lock, hit.lease);
  if (lease == nullptr && hit.lease != 0) {
    fail(ErrorCode::timeout, "the hit's lease has expired or was released; look it up again");
  }
  const Range tokens = selection.tokens;
  const std::int64_t held = lease == nullptr ? 0 : std::ssize(lease->pages) * page_tokens();
  require(
      lease != nullptr && 0 <= tokens.start && tokens.start <= tokens.stop && tokens.stop <= held,
      "tokens are ", tokens, ", but the hit has ", held);
  require_match(lease->model->name == selection.spec.model, "the model is '", lease->model->name,
                "' in the hit and '", selection.spec.model, "' at the destination");
  const std::vector<PlaneDemand> demands = demands_of({&selection.spec, 1}, lock.index().interner);
  PoolGrant grant{.extents = plan_restore(lease->pages, demands, tokens)};
  OpenGrant opened{.pages = first_of(lease->pages, pages_through(tokens.stop, page_tokens()))};
  for (const PlaneDemand& demand : demands) {
    const std::int64_t rows = demand.row_shard.local(moved_rows(*demand.spec, tokens)).size();
    opened.restored_bytes += bytes_per_row(*demand.spec) * static_cast<std::uint64_t>(rows);
  }
  lock.index().hold(opened.pages);
  grant.ticket = open_grant(lock, std::move(opened));
  return grant;
}

std::uint64_t LocalService::open_grant(StateLock& lock, OpenGrant grant) {
  ++lock.stats().moves;
  open_grants_.emplace(++last_ticket_, std::move(grant));
  return last_ticket_;
}

void LocalService::close_grant(StateLock& lock, const OpenGrant& grant,
                               const CopyOutcome& outcome) {
  StoreStats& stats = lock.stats();
  const std::uint64_t written = end_writes(lock.index(), grant.writes, outcome);
  if (outcome.copied) {
    stats.put_bytes += written;
    stats.restored_bytes += grant.restored_bytes;
  } else if (written > 0) {
    ++stats.abandoned_puts;
  }
  --stats.moves;
  lock.drop_holds(grant.pages);
}

void LocalService::finish(std::uint64_t ticket, const CopyOutcome& outcome) {
  StateLock lock = core_->lock();
  const auto found = open_grants_.extract(ticket);
  require(!found.empty(), "there is no ticket ", ticket);
  close_grant(lock, found.mapped(), outcome);
}

void LocalService::purge(const std::string& model) {
  StateLock lock = core_->lock();
  const PageChain pages = lock.index().pages.all_of(lock.index().interner.find(model));
  lock.index().hold(pages);
  for (Page* page : pages) {
    page->purged = true;
    for (Part& part : page->parts.all()) lock.index().drop_record(part);
    lock.index().refresh_page(*page);
  }
  lock.drop_holds(pages);
  if (ClusterSide* cluster = core_->cluster())
    cluster->sharer.ask_for_purge(lock, lock.index().interner.intern(model));
  if (PageSaver* saver = core_->saver()) saver->ask_for_erasures(lock);
}

PurgeProgress LocalService::await_purges() {
  StateLock lock = core_->lock();
  const auto progress = [&] {
    if (core_->saver() != nullptr && !core_->saver()->has_erased(lock))
      return PurgeProgress::running;
    const ClusterSide* cluster = core_->cluster();
    if (cluster == nullptr || cluster->sharer.has_purged(lock)) return PurgeProgress::done;
    return cluster->tier.health().is_reachable() ? PurgeProgress::running
                                                 : PurgeProgress::cluster_unreachable;
  };
  lock.wait(Signal::io_ended, Clock::now() + kShortWait,
            [&] { return progress() != PurgeProgress::running; });
  return progress();
}

std::uint64_t LocalService::flush(std::uint64_t mark) {
  StateLock lock = core_->lock();
  const Time now = Clock::now();
  const Time asked = mark == 0 ? now : Time(Duration(mark));
  const auto is_done = [&] {
    return (core_->saver() == nullptr || core_->saver()->has_saved(lock, asked)) &&
           (core_->cluster() == nullptr || core_->cluster()->sharer.has_shared(lock, asked));
  };
  if (lock.wait(Signal::io_ended, now + kShortWait, is_done)) return 0;
  return static_cast<std::uint64_t>(asked.time_since_epoch().count());
}

std::vector<ModelUsage> LocalService::usage() {
  StateLock lock = core_->lock();
  std::vector<ModelUsage> found;
  for (const auto& [name, model] : lock.index().interner.models()) {
    if (model.usage.host_pages + model.usage.disk_pages > 0) found.push_back(model.usage);
  }
  return found;
}

PageEvents LocalService::events(std::uint64_t after) {
  return core_->lock().index().events.read(after);
}

bool LocalService::writing() const {
  const StateLock lock = core_->lock();
  return std::ranges::any_of(open_grants_,
                             [](const auto& each) { return !each.second.writes.empty(); });
}

}  // namespace kvferry::detail::store

#include "store/service/local_service.hpp"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "store/index/hit_search.hpp"
#include "store/index/restore_plan.hpp"
#include "store/schema/checks.hpp"
#include "store/schema/keys.hpp"
#include "store/tier/eviction.hpp"

namespace kvferry::detail::store {
namespace {

/// The number of pages that have any of the tokens before `stop`.
std::size_t pages_through(std::int64_t stop, std::int64_t page_tokens) {
  return static_cast<std::size_t>((stop + page_tokens - 1) / page_tokens);
}

PageChain first_of(const PageChain& chain, std::size_t count) {
  return {chain.begin(), chain.begin() + static_cast<std::ptrdiff_t>(count)};
}

}  // namespace

LocalService::LocalService(std::shared_ptr<StoreCore> core) : core_(std::move(core)) {
  StateLock lock = core_->lock();
  ++lock.stats().clients;
}

LocalService::~LocalService() {  // NOLINT(bugprone-exception-escape): only if memory runs out.
  StateLock lock = core_->lock();
  for (const auto& [ticket, grant] : open_grants_) close_grant(lock, grant, false);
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
  return static_cast<std::int64_t>(longest_hit(chain, demands_of(specs, lock.index().interner))) *
         page_tokens();
}

Hit LocalService::lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl) {
  require(ttl > 0, "ttl is ", ttl, " s; expected more than 0");
  StateLock lock = core_->lock();
  PageChain chain = find_pages(lock, specs, keys);
  const std::vector<PlaneDemand> demands = demands_of(specs, lock.index().interner);
  chain.resize(longest_hit(chain, demands));
  lock.index().hold(chain);
  std::set<std::size_t> from_disk;
  if (std::ranges::any_of(
          chain, [](Page* page) { return page != nullptr && page->tier_only_parts > 0; })) {
    for (const auto& [position, part] : parts_to_promote(chain, demands))
      from_disk.insert(position);
    core_->promoter().promote(lock, chain, demands);
    from_disk.erase(from_disk.lower_bound(chain.size()), from_disk.end());
  }
  Hit hit{.tokens = std::ssize(chain) * page_tokens(),
          .store = core_->id(),
          .disk_tokens = std::ssize(from_disk) * page_tokens()};
  StoreStats& stats = lock.stats();
  ++stats.lookups;
  stats.lookup_tokens += keys.size() * static_cast<std::uint64_t>(page_tokens());
  stats.hit_tokens += static_cast<std::uint64_t>(hit.tokens);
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

bool LocalService::reserve_page(StateLock& lock, WriteReservation& reservation, Page& page,
                                std::int64_t position) {
  while (true) {
    const WriteReservation::Result result = reservation.add(page, position);
    if (result == WriteReservation::Result::reserved) break;
    if (result == WriteReservation::Result::wait_for_io) {
      lock.wait();
    } else if (!reservation.split_finer() && !make_room(lock, core_->saver())) {
      return false;
    }
  }
  for (Part* part : std::exchange(reservation.stale_records, {}))
    core_->records().drop(lock, *part);
  return true;
}

PoolGrant LocalService::begin_put(const SpanSelection& selection, const PageKeys& keys) {
  require_valid_put(selection, keys, page_tokens(), pool().bytes());
  StateLock lock = core_->lock();
  Interner& interner = lock.index().interner;
  for (const PlaneSpec& plane : selection.spec.planes) interner.intern(PlaneKind::of(plane));
  const std::vector<PlaneDemand> demands = demands_of({&selection.spec, 1}, interner);
  PageChain chain = lock.index().add_and_hold(
      interner.intern(selection.spec.model), keys,
      std::min(keys.size(), pages_through(selection.tokens.stop, page_tokens())));
  WriteReservation reservation(lock.index(), demands, selection.tokens,
                               Clock::now() - core_->put_timeout());
  const std::size_t wanted = chain.size();
  for (std::size_t next = 0; next < chain.size();) {
    if (reserve_page(lock, reservation, *chain[next], static_cast<std::int64_t>(next))) {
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

void LocalService::close_grant(StateLock& lock, const OpenGrant& grant, bool copied) {
  StoreStats& stats = lock.stats();
  const std::uint64_t written = end_writes(lock.index(), grant.writes, copied);
  if (copied) {
    stats.put_bytes += written;
    stats.restored_bytes += grant.restored_bytes;
  } else if (written > 0) {
    ++stats.abandoned_puts;
  }
  --stats.moves;
  lock.drop_holds(grant.pages);
}

void LocalService::finish(std::uint64_t ticket, bool copied) {
  StateLock lock = core_->lock();
  const auto found = open_grants_.extract(ticket);
  require(!found.empty(), "there is no ticket ", ticket);
  close_grant(lock, found.mapped(), copied);
}

void LocalService::purge(const std::string& model) {
  StateLock lock = core_->lock();
  const PageChain pages = lock.index().pages.all_of(lock.index().interner.find(model));
  lock.index().hold(pages);
  for (Page* page : pages) {
    page->purged = true;
    lock.index().refresh_page(*page);
  }
  core_->records().erase_purged(lock, pages);
  lock.drop_holds(pages);
}

std::uint64_t LocalService::flush(std::uint64_t pages) {
  StateLock lock = core_->lock();
  return core_->saver().flush(lock, pages);
}

bool LocalService::writing() const {
  const StateLock lock = core_->lock();
  return std::ranges::any_of(open_grants_,
                             [](const auto& each) { return !each.second.writes.empty(); });
}

}  // namespace kvferry::detail::store

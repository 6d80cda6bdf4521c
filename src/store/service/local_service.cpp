#include "store/service/local_service.hpp"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "store/index/coverage.hpp"
#include "store/schema/checks.hpp"
#include "store/schema/keys.hpp"

namespace kvferry::detail::store {
namespace {

std::size_t pages_through(std::int64_t stop, std::int64_t page_tokens) {
  return static_cast<std::size_t>((stop + page_tokens - 1) / page_tokens);
}

PageChain first_of(const PageChain& chain, std::size_t count) {
  return {chain.begin(), chain.begin() + static_cast<std::ptrdiff_t>(count)};
}

}  // namespace

LocalService::LocalService(std::shared_ptr<StoreCore> core)
    : core_(std::move(core)), index_(&core_->locked_state.index) {
  const Lock lock = core_->lock();
  ++core_->locked_state.stats.clients;
}

LocalService::~LocalService() {  // NOLINT(bugprone-exception-escape): only if memory runs out.
  const Lock lock = core_->lock();
  for (const auto& [number, ticket] : open_grants_) end(ticket, false);
  core_->end_leases_of(this);
  --core_->locked_state.stats.clients;
}

PageChain LocalService::find(std::span<const CacheSpec> specs, const PageKeys& keys) const {
  require_storable(specs, page_tokens());
  require_page_tokens(keys, page_tokens());
  return index_->pages.find(index_->interner.find(specs[0].model), keys, keys.size());
}

std::int64_t LocalService::peek(std::span<const CacheSpec> specs, const PageKeys& keys) {
  const Lock lock = core_->lock();
  const PageChain chain = find(specs, keys);
  return static_cast<std::int64_t>(longest_hit(chain, demands_of(specs, index_->interner))) *
         page_tokens();
}

Hit LocalService::lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl) {
  require(ttl > 0, "ttl is ", ttl, " s; expected more than 0");
  Lock lock = core_->lock();
  PageChain chain = find(specs, keys);
  const std::vector<PlaneDemand> demands = demands_of(specs, index_->interner);
  chain.resize(longest_hit(chain, demands));
  index_->hold(chain);
  std::set<std::size_t> from_disk;
  if (std::ranges::any_of(
          chain, [](Page* page) { return page != nullptr && page->tier_only_parts > 0; })) {
    for (const auto& [position, part] : parts_to_promote(chain, demands))
      from_disk.insert(position);
    core_->tiering.promote(lock, chain, demands);
    from_disk.erase(from_disk.lower_bound(chain.size()), from_disk.end());
  }
  Hit hit{.tokens = std::ssize(chain) * page_tokens(),
          .store = core_->id,
          .disk_tokens = std::ssize(from_disk) * page_tokens()};
  StoreStats& stats = core_->locked_state.stats;
  ++stats.lookups;
  stats.lookup_tokens += keys.size() * static_cast<std::uint64_t>(page_tokens());
  stats.hit_tokens += static_cast<std::uint64_t>(hit.tokens);
  if (chain.empty()) return hit;
  hit.lease = core_->add_lease({.pages = std::move(chain),
                                .model = index_->interner.find(specs[0].model),
                                .owner = this,
                                .deadline = Clock::now() + to_duration(Seconds(ttl), "ttl")});
  return hit;
}

void LocalService::release(const Hit& hit) {
  const Lock lock = core_->lock();
  if (hit.store == core_->id) core_->end_lease(hit.lease);
}

bool LocalService::reserve_page(Lock& lock, WriteReservation& reservation, Page& page,
                                std::int64_t position) {
  while (true) {
    const WriteReservation::Result result = reservation.add(page, position);
    if (result == WriteReservation::Result::reserved) break;
    if (result == WriteReservation::Result::wait_for_io) {
      core_->locked_state.changed.wait(lock);
    } else if (!reservation.split_finer() && !core_->tiering.make_room(lock)) {
      return false;
    }
  }
  for (Part* part : std::exchange(reservation.stale_records, {})) core_->tiering.forget(*part);
  return true;
}

PoolGrant LocalService::begin_put(const SpanSelection& selection, const PageKeys& keys) {
  require_valid_put(selection, keys, page_tokens(), pool().bytes());
  Lock lock = core_->lock();
  Interner& interner = index_->interner;
  for (const PlaneSpec& plane : selection.spec.planes) interner.intern(PlaneKind::of(plane));
  const std::vector<PlaneDemand> demands = demands_of({&selection.spec, 1}, interner);
  PageChain chain = index_->add_and_hold(
      interner.intern(selection.spec.model), keys,
      std::min(keys.size(), pages_through(selection.tokens.stop, page_tokens())));
  WriteReservation reservation(*index_, demands, selection.tokens,
                               Clock::now() - core_->put_timeout);
  const std::size_t wanted = chain.size();
  for (std::size_t next = 0; next < chain.size();) {
    if (reserve_page(lock, reservation, *chain[next], static_cast<std::int64_t>(next))) {
      ++next;
    } else {
      // What other ranks put of its last pages is of no use without the first, and makes room.
      core_->drop_holds({chain.back()});
      chain.pop_back();
    }
  }
  const std::uint64_t dropped = wanted - chain.size();
  core_->locked_state.stats.dropped_pages += dropped;
  return {.ticket = issue({.pages = std::move(chain), .writes = std::move(reservation.writes)}),
          .extents = std::move(reservation.extents),
          .dropped_pages = dropped};
}

PoolGrant LocalService::begin_restore(const SpanSelection& selection, const Hit& hit) {
  require_storable({&selection.spec, 1}, page_tokens());
  require(hit.store == core_->id, "the hit is of another store, or of this one before a restart");
  const Lock lock = core_->lock();
  const HitLease* lease = core_->find_lease(hit.lease);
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
  const std::vector<PlaneDemand> demands = demands_of({&selection.spec, 1}, index_->interner);
  PoolGrant grant{.extents = plan_restore(lease->pages, demands, tokens)};
  OpenGrant ticket{.pages = first_of(lease->pages, pages_through(tokens.stop, page_tokens()))};
  for (const PlaneDemand& demand : demands) {
    const std::int64_t rows = demand.row_shard.local(moved_rows(*demand.spec, tokens)).size();
    ticket.restored_bytes += bytes_per_row(*demand.spec) * static_cast<std::uint64_t>(rows);
  }
  index_->hold(ticket.pages);
  grant.ticket = issue(std::move(ticket));
  return grant;
}

std::uint64_t LocalService::issue(OpenGrant ticket) {
  ++core_->locked_state.stats.moves;
  open_grants_.emplace(++last_ticket_, std::move(ticket));
  return last_ticket_;
}

void LocalService::end(const OpenGrant& ticket, bool copied) {
  StoreStats& stats = core_->locked_state.stats;
  const std::uint64_t written = end_writes(*index_, ticket.writes, copied);
  if (copied) {
    stats.put_bytes += written;
    stats.restored_bytes += ticket.restored_bytes;
  } else if (written > 0) {
    ++stats.abandoned_puts;
  }
  --stats.moves;
  core_->drop_holds(ticket.pages);
}

void LocalService::finish(std::uint64_t ticket, bool copied) {
  const Lock lock = core_->lock();
  const auto found = open_grants_.extract(ticket);
  require(!found.empty(), "there is no ticket ", ticket);
  end(found.mapped(), copied);
}

void LocalService::purge(const std::string& model) {
  Lock lock = core_->lock();
  const PageChain pages = index_->pages.all_of(index_->interner.find(model));
  index_->hold(pages);
  for (Page* page : pages) {
    page->purged = true;
    index_->refresh_page(*page);
  }
  core_->tiering.erase(lock, pages);
  core_->drop_holds(pages);
}

std::uint64_t LocalService::flush(std::uint64_t pages) {
  Lock lock = core_->lock();
  return core_->tiering.flush(lock, pages);
}

bool LocalService::writing() const {
  const Lock lock = core_->lock();
  return std::ranges::any_of(open_grants_,
                             [](const auto& each) { return !each.second.writes.empty(); });
}

}  // namespace kvferry::detail::store

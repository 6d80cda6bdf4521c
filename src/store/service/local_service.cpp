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

Chain first_of(const Chain& chain, std::size_t count) {
  return {chain.begin(), chain.begin() + static_cast<std::ptrdiff_t>(count)};
}

}  // namespace

Session::Session(std::shared_ptr<Keeper> keeper)
    : keeper_(std::move(keeper)), index_(&keeper_->ledger.index) {
  const Lock lock = keeper_->lock();
  ++keeper_->ledger.stats.clients;
}

Session::~Session() {  // NOLINT(bugprone-exception-escape): only if memory runs out.
  const Lock lock = keeper_->lock();
  for (const auto& [number, ticket] : tickets_) end(ticket, false);
  keeper_->end_leases_of(this);
  --keeper_->ledger.stats.clients;
}

Chain Session::find(std::span<const CacheSpec> specs, const PageKeys& keys) const {
  require_storable(specs, page_tokens());
  require_page_tokens(keys, page_tokens());
  return index_->pages.find(index_->catalogue.find(specs[0].model), keys, keys.size());
}

std::int64_t Session::peek(std::span<const CacheSpec> specs, const PageKeys& keys) {
  const Lock lock = keeper_->lock();
  const Chain chain = find(specs, keys);
  return static_cast<std::int64_t>(hit_pages(chain, needs_of(specs, index_->catalogue))) *
         page_tokens();
}

Hit Session::lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl) {
  require(ttl > 0, "ttl is ", ttl, " s; expected more than 0");
  Lock lock = keeper_->lock();
  Chain chain = find(specs, keys);
  const std::vector<Need> needs = needs_of(specs, index_->catalogue);
  chain.resize(hit_pages(chain, needs));
  index_->hold(chain);
  std::set<std::size_t> from_disk;
  if (std::ranges::any_of(chain, [](Page* page) { return page != nullptr && page->absent > 0; })) {
    for (const auto& [position, part] : absent_parts(chain, needs)) from_disk.insert(position);
    keeper_->tiering.promote(lock, chain, needs);
    from_disk.erase(from_disk.lower_bound(chain.size()), from_disk.end());
  }
  Hit hit{.tokens = std::ssize(chain) * page_tokens(),
          .store = keeper_->id,
          .disk_tokens = std::ssize(from_disk) * page_tokens()};
  StoreStats& stats = keeper_->ledger.stats;
  ++stats.lookups;
  stats.lookup_tokens += keys.size() * static_cast<std::uint64_t>(page_tokens());
  stats.hit_tokens += static_cast<std::uint64_t>(hit.tokens);
  if (chain.empty()) return hit;
  hit.lease = keeper_->add_lease({.pages = std::move(chain),
                                  .model = index_->catalogue.find(specs[0].model),
                                  .owner = this,
                                  .deadline = Clock::now() + to_duration(Seconds(ttl), "ttl")});
  return hit;
}

void Session::release(const Hit& hit) {
  const Lock lock = keeper_->lock();
  if (hit.store == keeper_->id) keeper_->end_lease(hit.lease);
}

bool Session::claim_page(Lock& lock, Claim& claim, Page& page, std::int64_t position) {
  while (true) {
    const Claim::Result result = claim.add(page, position);
    if (result == Claim::Result::claimed) break;
    if (result == Claim::Result::busy) {
      keeper_->ledger.changed.wait(lock);
    } else if (!claim.cut_finer() && !keeper_->tiering.make_room(lock)) {
      return false;
    }
  }
  for (Part* part : std::exchange(claim.outdated, {})) keeper_->tiering.forget(*part);
  return true;
}

Grant Session::begin_put(const Selection& selection, const PageKeys& keys) {
  require_puttable(selection, keys, page_tokens(), pool().bytes());
  Lock lock = keeper_->lock();
  Catalogue& catalogue = index_->catalogue;
  for (const PlaneSpec& plane : selection.spec.planes) catalogue.add(PlaneKind::of(plane));
  const std::vector<Need> needs = needs_of({&selection.spec, 1}, catalogue);
  Chain chain =
      index_->hold_all(catalogue.add(selection.spec.model), keys,
                       std::min(keys.size(), pages_through(selection.tokens.stop, page_tokens())));
  Claim claim(*index_, needs, selection.tokens, Clock::now() - keeper_->put_timeout);
  const std::size_t wanted = chain.size();
  for (std::size_t next = 0; next < chain.size();) {
    if (claim_page(lock, claim, *chain[next], static_cast<std::int64_t>(next))) {
      ++next;
    } else {
      // What other ranks put of its last pages is of no use without the first, and makes room.
      keeper_->let_go({chain.back()});
      chain.pop_back();
    }
  }
  const std::uint64_t dropped = wanted - chain.size();
  keeper_->ledger.stats.dropped_pages += dropped;
  return {.ticket = issue({.pages = std::move(chain), .writes = std::move(claim.writes)}),
          .extents = std::move(claim.extents),
          .dropped_pages = dropped};
}

Grant Session::begin_restore(const Selection& selection, const Hit& hit) {
  require_storable({&selection.spec, 1}, page_tokens());
  require(hit.store == keeper_->id, "the hit is of another store, or of this one before a restart");
  const Lock lock = keeper_->lock();
  const Lease* lease = keeper_->find_lease(hit.lease);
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
  const std::vector<Need> needs = needs_of({&selection.spec, 1}, index_->catalogue);
  Grant grant{.extents = extents_to_read(lease->pages, needs, tokens)};
  Ticket ticket{.pages = first_of(lease->pages, pages_through(tokens.stop, page_tokens()))};
  for (const Need& need : needs) {
    const std::int64_t rows = need.row_shard.local(moved_rows(*need.spec, tokens)).size();
    ticket.restored_bytes += bytes_per_row(*need.spec) * static_cast<std::uint64_t>(rows);
  }
  index_->hold(ticket.pages);
  grant.ticket = issue(std::move(ticket));
  return grant;
}

std::uint64_t Session::issue(Ticket ticket) {
  ++keeper_->ledger.stats.moves;
  tickets_.emplace(++last_ticket_, std::move(ticket));
  return last_ticket_;
}

void Session::end(const Ticket& ticket, bool moved) {
  StoreStats& stats = keeper_->ledger.stats;
  const std::uint64_t written = end_writes(*index_, ticket.writes, moved);
  if (moved) {
    stats.put_bytes += written;
    stats.restored_bytes += ticket.restored_bytes;
  } else if (written > 0) {
    ++stats.abandoned_puts;
  }
  --stats.moves;
  keeper_->let_go(ticket.pages);
}

void Session::finish(std::uint64_t ticket, bool moved) {
  const Lock lock = keeper_->lock();
  const auto found = tickets_.extract(ticket);
  require(!found.empty(), "there is no ticket ", ticket);
  end(found.mapped(), moved);
}

void Session::purge(const std::string& model) {
  Lock lock = keeper_->lock();
  const Chain pages = index_->pages.all_of(index_->catalogue.find(model));
  index_->hold(pages);
  for (Page* page : pages) {
    page->purged = true;
    index_->settle(*page);
  }
  keeper_->tiering.erase(lock, pages);
  keeper_->let_go(pages);
}

std::uint64_t Session::flush(std::uint64_t pages) {
  Lock lock = keeper_->lock();
  return keeper_->tiering.flush(lock, pages);
}

bool Session::writing() const {
  const Lock lock = keeper_->lock();
  return std::ranges::any_of(tickets_,
                             [](const auto& each) { return !each.second.writes.empty(); });
}

}  // namespace kvferry::detail::store

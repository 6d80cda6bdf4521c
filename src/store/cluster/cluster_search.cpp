#include "store/cluster/cluster_search.hpp"

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

#include "store/cluster/object_names.hpp"
#include "store/index/hit_search.hpp"
#include "store/schema/page_region.hpp"

namespace kvferry::detail::store {
namespace {

constexpr std::size_t kMaxSearches = 16;
constexpr auto kHealthCheckPeriod = std::chrono::milliseconds(50);

/// How long an answer may take before computing `tokens` would be faster. A large model takes about
/// this long for a token.
Duration worthwhile_wait(std::int64_t tokens) {
  return std::max<Duration>(std::chrono::milliseconds(25), tokens * std::chrono::microseconds(50));
}

struct WantedCells {
  const PlaneKind* kind = nullptr;
  CellRect cells;
  bool anchored = false;
};

struct UsefulForm {
  std::string digest;
  PartForm form;
  bool anchored = false;
};

struct FoundPart {
  std::size_t position = 0;
  UsefulForm form;
};

/// One lookup's search. It runs on another thread, and may outlast the lookup.
struct SearchTask {
  ClusterTier* tier = nullptr;
  FormCatalog* catalog = nullptr;
  PageKeys keys;
  std::vector<WantedCells> wanted{};
  /// The first page of which this host lacks cells that every hit needs.
  std::size_t first_missing = 0;
  /// The first page whose window or state could make the hit longer.
  std::size_t first_anchored = 0;
  Time deadline;
  std::vector<FoundPart> found{};
  bool reads_catalog = false;
  bool done = false;

  [[nodiscard]] std::vector<UsefulForm> useful_forms(const StateLock& lock) const {
    std::vector<UsefulForm> useful;
    for (const auto& listed : catalog->forms(lock)) {
      const PartShape& shape = *listed.second.shape;
      const auto cells = std::ranges::find_if(wanted, [&](const WantedCells& each) {
        return each.kind == shape.plane && rects_overlap(each.cells, shape.cells);
      });
      if (cells == wanted.end()) continue;
      useful.push_back(
          {.digest = listed.first, .form = listed.second, .anchored = cells->anchored});
    }
    return useful;
  }

  /// Adds to `found` the parts of the pages from `first` to before `stop`. Returns whether the
  /// catalog has grown. May unlock.
  bool ask(StateLock& lock, std::size_t first, std::size_t stop) {
    const std::vector<UsefulForm> forms = useful_forms(lock);
    std::vector<TierObject> objects{{.name = catalog->next_entry(lock)}};
    std::vector<std::pair<std::size_t, const UsefulForm*>> asked;
    bool failed = false;
    {
      const UnlockScope unlocked(lock);
      for (std::size_t position = first; position < stop; ++position) {
        const std::string prefix = page_prefix(catalog->prefix(), position, keys[position]);
        for (const UsefulForm& form : forms) {
          if (position < first_missing && !form.anchored) continue;
          objects.push_back({.name = prefix + form.digest});
          asked.emplace_back(position, &form);
        }
      }
      tier->find(objects, deadline);
      for (std::size_t i = 0; i < asked.size(); ++i) {
        if (objects[i + 1].status == TierStatus::ok)
          found.push_back({.position = asked[i].first, .form = *asked[i].second});
      }
      failed = std::ranges::count(objects, TierStatus::unreachable, &TierObject::status) > 0;
    }
    if (failed) ++lock.stats().cluster_errors;
    return objects[0].status == TierStatus::ok;
  }

  bool read_catalog(StateLock& lock) {
    reads_catalog = true;
    const bool succeeded = catalog->read(lock);
    reads_catalog = false;
    return succeeded;
  }

  void run(StateLock& lock) {
    if (catalog->is_stale(lock)) read_catalog(lock);
    const std::size_t rest = std::min(first_missing + 1, keys.size());
    if (ask(lock, first_anchored, rest) && read_catalog(lock)) {
      found.clear();
      ask(lock, first_anchored, rest);
    }
    const bool has_first =
        std::ranges::any_of(found, [](const FoundPart& part) { return !part.form.anchored; });
    if (has_first && rest < keys.size()) ask(lock, rest, keys.size());
  }
};

void add_to_index(PageIndex& index, Page& page, const PartForm& form) {
  for (const Part& part : page.parts.near(form.shape->cells)) {
    if (part.shape == form.shape && part.filled.covers(form.rows)) return;
  }
  index.refresh_part(
      page, page.parts.add({.shape = form.shape, .filled = form.rows, .only_in_cluster = true}));
}

}  // namespace

ClusterSearch::ClusterSearch(LockedState& state, ClusterTier& tier, FormCatalogs& catalogs)
    : tier_(&tier), catalogs_(&catalogs), threads_(state, "kvferry-search", kMaxSearches) {}

void ClusterSearch::extend(StateLock& lock, const InternedModel* model, const PageKeys& keys,
                           std::span<const PlaneDemand> demands, PageChain& chain, Time deadline) {
  const auto local = static_cast<std::int64_t>(longest_hit(chain, demands, Place::disk));
  if (local == std::ssize(keys) || !tier_->health().is_prompt() || Clock::now() >= deadline) return;
  // A conversation's next turn lacks only its new pages, and must not wait long to hear that.
  const std::int64_t lacking = (std::ssize(keys) - local) * lock.index().interner.page_tokens();
  if (local > 0 && tier_->health().usual_time() > worthwhile_wait(lacking)) return;
  FormCatalog& catalog = catalogs_->of(lock, model);
  const std::uint64_t purges = catalog.purges_done;
  if (catalog.purges_asked > purges) return;

  // A master that hangs must leave time to read what is on this host's disk.
  if (std::cmp_greater(local, longest_hit(chain, demands, Place::pool)))
    deadline -= (deadline - Clock::now()) / 2;

  const std::size_t first_missing = unanchored_prefix(chain, demands);
  const auto search = std::make_shared<SearchTask>(SearchTask{.tier = tier_,
                                                              .catalog = &catalog,
                                                              .keys = keys,
                                                              .first_missing = first_missing,
                                                              .first_anchored = first_missing,
                                                              .deadline = deadline});
  for (const PlaneDemand& demand : demands) {
    search->wanted.push_back(
        {.kind = demand.kind, .cells = demand.cells, .anchored = demand.anchored()});
    if (!demand.anchored()) continue;
    const Range pages = demand.pages({.start = 0, .stop = (local + 1) * demand.page_tokens});
    search->first_anchored =
        std::min(search->first_anchored, static_cast<std::size_t>(pages.start));
  }
  const auto task = [search](StateLock& its_lock) {
    search->run(its_lock);
    search->done = true;
  };
  if (!threads_.try_start(lock, task)) return;
  while (!search->done) {
    const bool hangs = search->reads_catalog && catalog.is_unreadable(lock);
    if (Clock::now() >= deadline || hangs || !tier_->health().is_prompt()) {
      ++lock.stats().late_lookups;
      return;
    }
    lock.wait(Signal::io_ended, std::min(deadline, Clock::now() + kHealthCheckPeriod));
  }
  if (search->found.empty() || catalog.purges_asked > purges) return;

  PageIndex& index = lock.index();
  const std::size_t length = std::max(first_missing, search->found.back().position + 1);
  index.drop_holds(std::exchange(chain, index.add_and_hold(model, keys, length)));
  for (const FoundPart& part : search->found)
    add_to_index(index, *chain[part.position], part.form.form);
}

}  // namespace kvferry::detail::store

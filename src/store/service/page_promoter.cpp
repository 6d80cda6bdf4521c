#include "store/service/page_promoter.hpp"

#include <algorithm>
#include <memory>
#include <vector>

namespace kvferry::detail::store {
namespace {

/// The pool ran out of room at `unplaced`. Cutting pages off the end of the prefix frees their room
/// for earlier pages. Returns the greatest length at which the rest may then fit.
std::size_t longest_to_fit(std::span<Page* const> prefix, std::span<const AbsentPart> unplaced) {
  std::vector<std::uint64_t> unplaced_bytes(prefix.size());
  std::uint64_t lacking = 0;
  for (const auto& [page, part] : unplaced) {
    unplaced_bytes[page->position] += part->shape->bytes;
    lacking += part->shape->bytes;
  }
  std::uint64_t freed = 0;
  std::size_t length = prefix.size();
  while (length > unplaced.front().page->position && freed < lacking) {
    lacking -= unplaced_bytes[--length];
    if (prefix[length] == nullptr) continue;
    for (const Part& part : prefix[length]->parts.all()) freed += part.slot ? part.shape->bytes : 0;
  }
  return length;
}

std::optional<std::uint32_t> make_room_for(PageIndex& index, const PartShape& shape) {
  std::optional<std::uint32_t> slot = index.allocate(shape);
  while (!slot && index.slots_for(shape) <= index.slots() && index.evict_oldest())
    slot = index.allocate(shape);
  return slot;
}

}  // namespace

PagePromoter::PagePromoter(LockedState& state, const HostPool& pool, Tier* disk, Tier* cluster) {
  if (disk != nullptr) readers_.try_emplace(Place::disk, state, pool, *disk, Place::disk);
  if (cluster != nullptr)
    readers_.try_emplace(Place::cluster, state, pool, *cluster, Place::cluster);
}

PromotedPages PagePromoter::promote(StateLock& lock, PageChain& chain,
                                    std::span<const PlaneDemand> demands, Place farthest,
                                    Time deadline) {
  // Holds are dropped by whole chains, which keeps the LRU order of PageIndex.
  const auto cut_to = [&](std::size_t length) {
    if (length == chain.size()) return;
    const PageChain longer = chain;
    chain.resize(length);
    lock.index().hold(chain);
    lock.index().drop_holds(longer);
  };
  std::vector<Place> sources;
  // A part that fails to load, or does not fit, shortens the hit. The shorter hit may need the
  // state or the window of another page, so search again until nothing is absent.
  while (true) {
    cut_to(longest_hit(chain, demands, farthest));
    std::vector<AbsentPart> absent = parts_to_promote(chain, demands);
    if (absent.empty()) break;
    const auto is_stuck = [&](const AbsentPart& each) {
      return readers_.at(each.part->place()).is_stuck(lock);
    };
    if (Clock::now() >= deadline || std::ranges::any_of(absent, is_stuck)) {
      ++lock.stats().late_lookups;
      for (const AbsentPart& each : absent) each.part->overdue = true;
      cut_to(longest_hit(chain, demands, Place::pool));
      break;
    }
    sources.resize(chain.size(), Place::pool);
    for (const auto& [page, part] : absent)
      sources[page->position] = std::max(sources[page->position], part->place());
    std::erase_if(absent, [](const AbsentPart& each) { return each.part->loading; });
    if (absent.empty()) {
      lock.wait(Signal::io_ended, deadline);
    } else {
      cut_to(load_parts(lock, chain, absent, deadline));
    }
  }
  sources.resize(std::min(sources.size(), chain.size()));
  return {.from_disk = static_cast<std::size_t>(std::ranges::count(sources, Place::disk)),
          .from_cluster = static_cast<std::size_t>(std::ranges::count(sources, Place::cluster))};
}

std::size_t PagePromoter::load_parts(StateLock& lock, std::span<Page* const> prefix,
                                     std::span<const AbsentPart> absent, Time deadline) {
  PageIndex& index = lock.index();
  std::size_t length = prefix.size();
  std::map<Place, std::shared_ptr<ReadQueue>> queues;
  for (std::size_t i = 0; i < absent.size(); ++i) {
    const std::optional<std::uint32_t> slot = make_room_for(index, *absent[i].part->shape);
    if (!slot) {
      length = longest_to_fit(prefix, absent.subspan(i));
      break;
    }
    std::shared_ptr<ReadQueue>& queue = queues[absent[i].part->place()];
    if (!queue) queue = std::make_shared<ReadQueue>(deadline);
    queue->add(absent[i], *slot);
  }
  for (bool reading = true; reading && Clock::now() < deadline;) {
    reading = false;
    for (const auto& [place, queue] : queues) {
      readers_.at(place).start_threads(lock, queue);
      reading = reading || !queue->has_ended();
    }
    if (reading) lock.wait(Signal::io_ended, deadline);
  }
  for (const auto& [place, queue] : queues) {
    queue->cancel(lock);
    length = std::min(length, queue->first_unreadable_page);
  }
  return length;
}

}  // namespace kvferry::detail::store

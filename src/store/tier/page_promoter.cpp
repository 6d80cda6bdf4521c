#include "store/tier/page_promoter.hpp"

#include <algorithm>
#include <atomic>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "store/index/hit_search.hpp"
#include "store/tier/eviction.hpp"
#include "store/tier/record_label.hpp"

namespace kvferry::detail::store {
namespace {

// Readers mostly wait for the disk, not for a core, and a disk needs several requests in flight.
constexpr std::size_t kReaderThreads = 8;

/// One record to read into a slot that has been allocated for it.
struct PartLoad {
  Page* page;
  Part* part;
  std::uint32_t slot;
  std::string label;
  Tier::Status status = Tier::Status::failed;
};

/// Sets the status of each load. Call without the store's lock.
void read_in_parallel(Tier& tier, const HostPool& pool, std::vector<PartLoad>& loads) {
  std::atomic<std::size_t> next{0};
  const auto read_rest = [&] {
    for (std::size_t i = next++; i < loads.size(); i = next++) {
      PartLoad& load = loads[i];
      load.status = tier.read(load.part->record_id, load.label,
                              {pool.at(load.slot), load.part->shape->bytes});
    }
  };
  std::vector<std::jthread> readers;
  try {
    while (readers.size() + 1 < std::min(kReaderThreads, loads.size())) {
      readers.emplace_back(read_rest);
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
  read_rest();
}

/// The pool ran out of room at page `full_at`. Cutting pages off the end of the prefix frees their
/// room for earlier pages. Returns the greatest length at which the rest of `absent` may then fit.
std::size_t longest_to_fit(std::span<Page* const> prefix,
                           std::span<const std::pair<std::size_t, Part*>> absent,
                           std::size_t full_at) {
  std::vector<std::uint64_t> absent_bytes(prefix.size());
  std::uint64_t lacking = 0;
  for (const auto& [position, part] : absent) {
    absent_bytes[position] += part->shape->bytes;
    if (position >= full_at) lacking += part->shape->bytes;
  }
  std::uint64_t freed = 0;
  std::size_t length = prefix.size();
  while (length > full_at && freed < lacking) {
    lacking -= absent_bytes[--length];
    if (prefix[length] == nullptr) continue;
    for (const Part& part : prefix[length]->parts) freed += part.slot ? part.shape->bytes : 0;
  }
  return length;
}

}  // namespace

void PagePromoter::promote(StateLock& lock, PageChain& chain,
                           std::span<const PlaneDemand> demands) {
  // Holds are dropped by whole chains, which keeps the LRU order of PageIndex.
  const auto cut_to = [&](std::size_t length) {
    if (length == chain.size()) return;
    const PageChain longer = chain;
    chain.resize(length);
    lock.index().hold(chain);
    lock.index().drop_holds(longer);
  };
  // A part that fails to load, or does not fit, shortens the hit. The shorter hit may need the
  // state or the window of another page, so search again until nothing is absent.
  while (true) {
    cut_to(longest_hit(chain, demands));
    if (parts_to_promote(chain, demands).empty()) return;
    if (promoting_) {
      lock.wait();
      continue;
    }
    promoting_ = true;
    cut_to(load_parts(lock, chain, demands));
    promoting_ = false;
    lock.notify_all();
  }
}

std::size_t PagePromoter::load_parts(StateLock& lock, std::span<Page* const> prefix,
                                     std::span<const PlaneDemand> demands) {
  PageIndex& index = lock.index();
  const auto absent = parts_to_promote(prefix, demands);
  for (const auto& [position, part] : absent) ++prefix[position]->io_count;
  std::size_t length = prefix.size();
  std::vector<PartLoad> loads;
  for (const auto& [position, part] : absent) {
    std::optional<std::uint32_t> slot = index.allocate(*part->shape);
    while (!slot && index.slots_for(*part->shape) <= index.slots() && make_room(lock, *saver_)) {
      slot = index.allocate(*part->shape);
    }
    if (!slot) {
      length = longest_to_fit(prefix, absent, position);
      break;
    }
    Page* page = prefix[position];
    loads.push_back({.page = page, .part = part, .slot = *slot, .label = label_of(*page, *part)});
  }
  {
    const UnlockScope unlocked(lock);
    read_in_parallel(records_->tier(), *pool_, loads);
  }
  for (const PartLoad& load : loads) {
    if (load.status == Tier::Status::ok) {
      load.part->slot = load.slot;
      lock.stats().promoted_bytes += load.part->shape->bytes;
      continue;
    }
    index.deallocate(*load.part->shape, load.slot);
    count_tier_failure(lock.stats(), load.status);
    if (load.status == Tier::Status::transient) {
      length = std::min<std::size_t>(length, load.page->position);
    } else {
      records_->drop(lock, *load.part);
    }
  }
  for (const auto& [position, part] : absent) {
    --prefix[position]->io_count;
    index.refresh_page(*prefix[position]);
  }
  return length;
}

}  // namespace kvferry::detail::store

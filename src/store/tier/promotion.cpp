// The part of Tiering that brings parts back into the pool.
#include <algorithm>
#include <atomic>
#include <utility>

#include "store/index/coverage.hpp"
#include "store/tier/record_label.hpp"
#include "store/tier/tiering.hpp"

namespace kvferry::detail::store {
namespace {

using Status = Tier::Status;

// They wait for the disk more than for a core, and a disk needs several requests in flight.
constexpr std::size_t kReaders = 8;

/// The pool is full at page `stuck`. The prefix's last pages can give their room to those after it.
std::size_t longest_to_fit(std::span<Page* const> prefix,
                           std::span<const std::pair<std::size_t, Part*>> absent,
                           std::size_t stuck) {
  std::vector<std::uint64_t> wanted(prefix.size());
  std::uint64_t lacking = 0;
  for (const auto& [position, part] : absent) {
    wanted[position] += part->shape->bytes;
    if (position >= stuck) lacking += part->shape->bytes;
  }
  std::uint64_t freed = 0;
  std::size_t length = prefix.size();
  while (length > stuck && freed < lacking) {
    lacking -= wanted[--length];
    if (prefix[length] == nullptr) continue;
    for (const Part& part : prefix[length]->parts) freed += part.slot ? part.shape->bytes : 0;
  }
  return length;
}

}  // namespace

struct Tiering::Load {
  Page* page;
  Part* part;
  std::uint32_t slot;
  std::string label;
  Status status = Status::failed;
};

void Tiering::read(std::vector<Load>& loads) {
  std::atomic<std::size_t> next{0};
  const auto work = [&] {
    for (std::size_t i = next++; i < loads.size(); i = next++) {
      Load& load = loads[i];
      load.status = tier_->read(load.part->record_id, load.label,
                                {locked_state_->pool.at(load.slot), load.part->shape->bytes});
    }
  };
  std::vector<std::jthread> readers;
  try {
    while (readers.size() + 1 < std::min(kReaders, loads.size())) readers.emplace_back(work);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer will do.
  }
  work();
}

/// Returns to how many pages the hit must be cut before the next attempt.
std::size_t Tiering::load(Lock& lock, std::span<Page* const> prefix,
                          std::span<const PlaneDemand> demands) {
  PageIndex& index = locked_state_->index;
  const auto absent = parts_to_promote(prefix, demands);
  for (const auto& [position, part] : absent) ++prefix[position]->io_count;
  std::size_t fitted = prefix.size();
  std::vector<Load> loads;
  for (const auto& [position, part] : absent) {
    std::optional<std::uint32_t> slot = index.allocate(*part->shape);
    while (!slot && index.slots_for(*part->shape) <= index.slots() && make_room(lock)) {
      slot = index.allocate(*part->shape);
    }
    if (!slot) {
      fitted = longest_to_fit(prefix, absent, position);
      break;
    }
    Page* page = prefix[position];
    loads.push_back({.page = page, .part = part, .slot = *slot, .label = label_of(*page, *part)});
  }
  {
    const Unlocked meanwhile(lock);
    read(loads);
  }
  for (const Load& load : loads) {
    if (load.status == Status::ok) {
      load.part->slot = load.slot;
      locked_state_->stats.promoted_bytes += load.part->shape->bytes;
    } else {
      index.deallocate(*load.part->shape, load.slot);
      count_failure(load.status);
      if (load.status != Status::transient) forget(*load.part);
      if (load.status == Status::transient)
        fitted = std::min<std::size_t>(fitted, load.page->position);
    }
  }
  for (const auto& [position, part] : absent) {
    --prefix[position]->io_count;
    index.refresh_page(*prefix[position]);
  }
  return fitted;
}

void Tiering::promote(Lock& lock, PageChain& chain, std::span<const PlaneDemand> demands) {
  const auto cut_to = [&](std::size_t length) {
    if (length == chain.size()) return;
    const PageChain longer = chain;
    chain.resize(length);
    locked_state_->index.hold(chain);
    locked_state_->index.drop_holds(longer);
  };
  // A part that fails, or does not fit, shortens the hit; that may then need other state.
  while (true) {
    cut_to(longest_hit(chain, demands));
    if (parts_to_promote(chain, demands).empty()) return;
    // One at a time, so that ranks that ask for the same pages read them once.
    if (promoting_) {
      locked_state_->changed.wait(lock);
      continue;
    }
    promoting_ = true;
    cut_to(load(lock, chain, demands));
    promoting_ = false;
    locked_state_->changed.notify_all();
  }
}

}  // namespace kvferry::detail::store

#include "store/tiering.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "store/coverage.hpp"
#include "store/label.hpp"

namespace kvferry::detail::store {
namespace {

using Status = Tier::Status;

// They wait for the disk more than for a core, and a disk needs several requests in flight.
constexpr std::size_t kReaders = 8;

/// Releases a lock for as long as it lives.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(&lock) { lock.unlock(); }
  ~Unlocked() { lock_->lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  Unlocked(Unlocked&&) = delete;
  Unlocked& operator=(Unlocked&&) = delete;

 private:
  Lock* lock_;
};

}  // namespace

struct Tiering::Load {
  Page* page;
  Part* part;
  std::uint32_t slot;
  std::string label;
  Status status = Status::failed;
};

Tiering::Tiering(Ledger& ledger, std::unique_ptr<Tier> tier, std::uint64_t capacity)
    : ledger_(&ledger), tier_(std::move(tier)), capacity_(capacity) {
  if (!tier_) return;
  recover();
  saver_ = std::thread([this] { save_in_background(); });
}

Tiering::~Tiering() {
  if (!tier_) return;
  Lock lock(ledger_->mutex);
  stopping_ = true;
  ledger_->changed.notify_all();
  lock.unlock();
  saver_.join();
}

void Tiering::recover() {
  Lock lock(ledger_->mutex);
  Index& index = ledger_->index;
  Chain pages;
  std::unordered_map<std::uint64_t, std::uint64_t> latest;  // By a page's hash, a record's id.
  tier_->scan([&](const Tier::Record& record) {
    Page* page = record.status == Status::ok ? add_record(index, record) : nullptr;
    if (page == nullptr) {
      count_failure(record.status);
      if (record.status != Status::failed) forgotten_.push_back(record.id);
      return;
    }
    page->parts.back().record_bytes = tier_->footprint(record.label.size(), record.data_bytes);
    ledger_->stats.disk_bytes_in_use += page->parts.back().record_bytes;
    if (page->parts.size() == 1) pages.push_back(page);
    latest[page->hash] = std::max(latest[page->hash], record.id);
  });
  // A page counts as written when the last that continues it was, and then goes after that one.
  std::ranges::sort(pages, std::greater{}, &Page::position);
  for (const Page* page : pages) {
    const std::uint64_t own = latest[page->hash];
    latest[page->parent] = std::max(latest[page->parent], own);
  }
  std::ranges::stable_sort(pages, {}, [&](const Page* page) { return latest[page->hash]; });
  for (Page* page : pages) index.for_tier.add(*page);
  shrink_to(capacity_, nullptr);
  erase_forgotten(lock);
}

void Tiering::count_failure(Status status) {
  const bool refused = status == Status::failed || status == Status::full;
  ++(refused ? ledger_->stats.disk_errors : ledger_->stats.corrupt_parts);
}

void Tiering::forget(Part& part) {
  if (part.record == 0) return;
  forgotten_.push_back(std::exchange(part.record, 0));
  ledger_->stats.disk_bytes_in_use -= part.record_bytes;
}

void Tiering::erase_forgotten(Lock& lock) {
  if (forgotten_.empty()) return;
  const std::vector<std::uint64_t> ids = std::exchange(forgotten_, {});
  const Unlocked meanwhile(lock);
  for (const std::uint64_t id : ids) tier_->erase(id);
}

/// Drops only pages that are older than `newest`.
bool Tiering::shrink_to(std::uint64_t bytes, const Page* newest) {
  Index& index = ledger_->index;
  Page* next = index.for_tier.oldest();
  while (ledger_->stats.disk_bytes_in_use > bytes) {
    if (next == nullptr || next == newest) return false;
    Page& page = *std::exchange(next, next->disk.newer);
    if (page.busy > 0) continue;
    for (Part& part : page.parts) forget(part);
    index.for_tier.remove(page);
    index.to_save.remove(page);
    index.settle(page);
  }
  return true;
}

bool Tiering::save(Lock& lock, Page& page, Part& part) {
  StoreStats& stats = ledger_->stats;
  const std::string label = label_of(page, part);
  const std::span<const std::byte> data(ledger_->pool.at(*part.slot), part.shape->bytes);
  const std::uint64_t bytes = tier_->footprint(label.size(), data.size());
  // Where the disk fills before the capacity does, new pages must still displace old ones.
  std::uint64_t room = capacity_;
  for (int attempt = 0; attempt < 2 && bytes <= room && shrink_to(room - bytes, &page); ++attempt) {
    stats.disk_bytes_in_use += bytes;
    erase_forgotten(lock);
    Tier::Record written;
    {
      const Unlocked meanwhile(lock);
      written = tier_->write(label, data);
    }
    if (written.status == Status::ok) {
      part.record = written.id;
      part.record_bytes = bytes;
      stats.demoted_bytes += data.size();
      return true;
    }
    stats.disk_bytes_in_use -= bytes;
    count_failure(written.status);
    room = written.status == Status::full ? stats.disk_bytes_in_use : 0;
  }
  return false;
}

// While a page is busy, no part that has no writer changes or goes.
void Tiering::save(Lock& lock, Page& page) {
  if (page.busy > 0) {
    ledger_->changed.wait(lock);
    return;
  }
  ledger_->index.to_save.remove(page);
  ++page.busy;
  saving_.push_back(&page);
  std::vector<Part*> parts;
  for (Part& part : page.parts) {
    if (part.record == 0 && part.writers == 0) parts.push_back(&part);
  }
  for (Part* part : parts) {
    if (!save(lock, page, *part)) break;
  }
  std::erase(saving_, &page);
  --page.busy;
  ledger_->index.settle(page);
  ledger_->changed.notify_all();
}

void Tiering::save_in_background() {
  pthread_setname_np(pthread_self(), "kvferry-disk");
  Lock lock(ledger_->mutex);
  while (true) {
    if (Page* page = ledger_->index.to_save.oldest()) {
      save(lock, *page);
    } else if (!forgotten_.empty()) {
      erase_forgotten(lock);
    } else if (stopping_) {
      return;
    } else {
      ledger_->changed.wait(lock);
    }
  }
}

void Tiering::flush(Lock& lock) {
  if (!tier_) return;
  // Only as many as wait now, or steady traffic would never let it end.
  for (std::size_t left = ledger_->index.to_save.size(); left > 0;) {
    Page* page = ledger_->index.to_save.oldest();
    if (page == nullptr) break;
    if (page->busy == 0) --left;
    save(lock, *page);
  }
  for (const Page* page : std::vector(saving_)) {
    ledger_->changed.wait(lock, [&] { return std::ranges::count(saving_, page) == 0; });
  }
  erase_forgotten(lock);
}

bool Tiering::make_room(Lock& lock) {
  Page* page = ledger_->index.in_pool.oldest();
  if (page == nullptr) return false;
  if (page->busy > 0 || page->dirty.linked) {
    save(lock, *page);
  } else {
    ledger_->index.evict(*page);
    ++ledger_->stats.evicted_pages;
  }
  return true;
}

void Tiering::read(std::vector<Load>& loads) {
  std::atomic<std::size_t> next{0};
  const auto work = [&] {
    for (std::size_t i = next++; i < loads.size(); i = next++) {
      Load& load = loads[i];
      load.status = tier_->read(load.part->record, load.label,
                                {ledger_->pool.at(load.slot), load.part->shape->bytes});
    }
  };
  std::vector<std::jthread> readers;
  try {
    while (readers.size() + 1 < std::min(kReaders, loads.size())) readers.emplace_back(work);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer will do.
  }
  work();
}

/// Returns how many of the pages there was room for.
std::size_t Tiering::load(Lock& lock, std::span<Page* const> prefix, std::span<const Need> needs) {
  Index& index = ledger_->index;
  const auto absent = absent_parts(prefix, needs);
  for (const auto& [position, part] : absent) ++prefix[position]->busy;
  std::size_t fitted = prefix.size();
  std::vector<Load> loads;
  for (const auto& [position, part] : absent) {
    std::optional<std::uint32_t> slot = index.allocate(*part->shape);
    while (!slot && index.slots_for(*part->shape) <= index.slots() && make_room(lock)) {
      slot = index.allocate(*part->shape);
    }
    if (!slot) {
      fitted = position;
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
      ledger_->stats.promoted_bytes += load.part->shape->bytes;
    } else {
      index.deallocate(*load.part->shape, load.slot);
      count_failure(load.status);
      forget(*load.part);
    }
  }
  for (const auto& [position, part] : absent) {
    --prefix[position]->busy;
    index.settle(*prefix[position]);
  }
  return fitted;
}

std::size_t Tiering::promote(Lock& lock, std::span<Page* const> chain,
                             std::span<const Need> needs) {
  // A part that fails, or does not fit, shortens the hit; that may then need other state.
  while (true) {
    chain = chain.first(hit_pages(chain, needs));
    if (absent_parts(chain, needs).empty()) return chain.size();
    // One at a time, so that ranks that ask for the same pages read them once.
    if (promoting_) {
      ledger_->changed.wait(lock);
      continue;
    }
    promoting_ = true;
    chain = chain.first(load(lock, chain, needs));
    promoting_ = false;
    ledger_->changed.notify_all();
  }
}

}  // namespace kvferry::detail::store

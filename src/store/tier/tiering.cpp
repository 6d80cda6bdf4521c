#include "store/tier/tiering.hpp"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "store/tier/label.hpp"

namespace kvferry::detail::store {

using Status = Tier::Status;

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

void Tiering::count_failure(Status status) {
  ++(status == Status::corrupt ? ledger_->stats.corrupt_parts : ledger_->stats.disk_errors);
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

void Tiering::erase(Lock& lock, std::span<Page* const> pages) {
  // A save that is under way would add a record afterwards.
  ledger_->changed.wait(lock, [&] {
    return std::ranges::none_of(pages, [](const Page* page) { return page->busy > 0; });
  });
  for (Page* page : pages) {
    for (Part& part : page->parts) forget(part);
    ledger_->index.settle(*page);
  }
  erase_forgotten(lock);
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
    page.owed = false;
    index.settle(page);
  }
  return true;
}

/// If `alone`, no other write can take the room that this makes.
Tier::Record Tiering::erase_and_write(Lock& lock, std::string_view label,
                                      std::span<const std::byte> data, bool alone) {
  const std::vector<std::uint64_t> ids = std::exchange(forgotten_, {});
  const Unlocked meanwhile(lock);
  const auto exclusive = alone ? std::unique_lock(writing_) : std::unique_lock<std::shared_mutex>();
  const auto shared = alone ? std::shared_lock<std::shared_mutex>() : std::shared_lock(writing_);
  for (const std::uint64_t id : ids) tier_->erase(id);
  return tier_->write(label, data);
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
    const Tier::Record written = erase_and_write(lock, label, data, attempt > 0);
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
  page.owed = false;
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

std::uint64_t Tiering::flush(Lock& lock, std::uint64_t pages) {
  const Time deadline = Clock::now() + std::chrono::milliseconds(50);
  // Only as many as waited at first, or steady traffic would never let it end.
  auto& waiting = ledger_->index.to_save;
  while ((pages = std::min<std::uint64_t>(pages, waiting.size())) > 0) {
    if (Clock::now() > deadline) return pages;
    if (waiting.oldest()->busy == 0) --pages;
    save(lock, *waiting.oldest());
  }
  for (const Page* page : std::vector(saving_)) {
    ledger_->changed.wait(lock, [&] { return std::ranges::count(saving_, page) == 0; });
  }
  erase_forgotten(lock);
  return 0;
}

bool Tiering::make_room(Lock& lock) {
  Page* page = ledger_->index.in_pool.oldest();
  if (page == nullptr) return false;
  if (page->busy > 0 || page->dirty.linked || (page->owed && page->unsaved > 0)) {
    save(lock, *page);
  } else {
    ledger_->index.evict(*page);
    ++ledger_->stats.evicted_pages;
  }
  return true;
}

}  // namespace kvferry::detail::store

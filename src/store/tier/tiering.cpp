#include "store/tier/tiering.hpp"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "store/tier/record_label.hpp"

namespace kvferry::detail::store {

using Status = Tier::Status;

Tiering::Tiering(LockedState& locked_state, std::unique_ptr<Tier> tier, std::uint64_t capacity)
    : locked_state_(&locked_state), tier_(std::move(tier)), capacity_(capacity) {
  if (!tier_) return;
  recover();
  saver_ = std::thread([this] { save_in_background(); });
}

Tiering::~Tiering() {
  if (!tier_) return;
  Lock lock(locked_state_->mutex);
  stopping_ = true;
  locked_state_->changed.notify_all();
  lock.unlock();
  saver_.join();
}

void Tiering::count_failure(Status status) {
  ++(status == Status::corrupt ? locked_state_->stats.corrupt_parts
                               : locked_state_->stats.disk_errors);
}

void Tiering::forget(Part& part) {
  if (part.record_id == 0) return;
  forgotten_.push_back(std::exchange(part.record_id, 0));
  locked_state_->stats.disk_bytes_in_use -= part.record_bytes;
}

void Tiering::erase_forgotten(Lock& lock) {
  if (forgotten_.empty()) return;
  const std::vector<std::uint64_t> ids = std::exchange(forgotten_, {});
  const Unlocked meanwhile(lock);
  for (const std::uint64_t id : ids) tier_->erase(id);
}

void Tiering::erase(Lock& lock, std::span<Page* const> pages) {
  // A save that is under way would add a record afterwards.
  locked_state_->changed.wait(lock, [&] {
    return std::ranges::none_of(pages, [](const Page* page) { return page->io_count > 0; });
  });
  for (Page* page : pages) {
    for (Part& part : page->parts) forget(part);
    locked_state_->index.refresh_page(*page);
  }
  erase_forgotten(lock);
}

/// Drops only pages that are older than `newest`.
bool Tiering::shrink_to(std::uint64_t bytes, const Page* newest) {
  PageIndex& index = locked_state_->index;
  Page* next = index.tier_lru.oldest();
  while (locked_state_->stats.disk_bytes_in_use > bytes) {
    if (next == nullptr || next == newest) return false;
    Page& page = *std::exchange(next, next->tier_lru_hook.newer);
    if (page.io_count > 0) continue;
    for (Part& part : page.parts) forget(part);
    index.tier_lru.remove(page);
    index.save_queue.remove(page);
    page.save_before_evict = false;
    index.refresh_page(page);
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
  StoreStats& stats = locked_state_->stats;
  const std::string label = label_of(page, part);
  const std::span<const std::byte> data(locked_state_->pool.at(*part.slot), part.shape->bytes);
  const std::uint64_t bytes = tier_->footprint(label.size(), data.size());
  // Where the disk fills before the capacity does, new pages must still displace old ones.
  std::uint64_t room = capacity_;
  for (int attempt = 0; attempt < 2 && bytes <= room && shrink_to(room - bytes, &page); ++attempt) {
    stats.disk_bytes_in_use += bytes;
    const Tier::Record written = erase_and_write(lock, label, data, attempt > 0);
    if (written.status == Status::ok) {
      part.record_id = written.id;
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
  if (page.io_count > 0) {
    locked_state_->changed.wait(lock);
    return;
  }
  locked_state_->index.save_queue.remove(page);
  page.save_before_evict = false;
  ++page.io_count;
  saving_.push_back(&page);
  std::vector<Part*> parts;
  for (Part& part : page.parts) {
    if (part.record_id == 0 && part.writers == 0) parts.push_back(&part);
  }
  for (Part* part : parts) {
    if (!save(lock, page, *part)) break;
  }
  std::erase(saving_, &page);
  --page.io_count;
  locked_state_->index.refresh_page(page);
  locked_state_->changed.notify_all();
}

void Tiering::save_in_background() {
  pthread_setname_np(pthread_self(), "kvferry-disk");
  Lock lock(locked_state_->mutex);
  while (true) {
    if (Page* page = locked_state_->index.save_queue.oldest()) {
      save(lock, *page);
    } else if (!forgotten_.empty()) {
      erase_forgotten(lock);
    } else if (stopping_) {
      return;
    } else {
      locked_state_->changed.wait(lock);
    }
  }
}

std::uint64_t Tiering::flush(Lock& lock, std::uint64_t pages) {
  const Time deadline = Clock::now() + std::chrono::milliseconds(50);
  // Only as many as waited at first, or steady traffic would never let it end.
  auto& waiting = locked_state_->index.save_queue;
  while ((pages = std::min<std::uint64_t>(pages, waiting.size())) > 0) {
    if (Clock::now() > deadline) return pages;
    if (waiting.oldest()->io_count == 0) --pages;
    save(lock, *waiting.oldest());
  }
  for (const Page* page : std::vector(saving_)) {
    locked_state_->changed.wait(lock, [&] { return std::ranges::count(saving_, page) == 0; });
  }
  erase_forgotten(lock);
  return 0;
}

bool Tiering::make_room(Lock& lock) {
  Page* page = locked_state_->index.pool_lru.oldest();
  if (page == nullptr) return false;
  if (page->io_count > 0 || page->save_queue_hook.linked ||
      (page->save_before_evict && page->unsaved_parts > 0)) {
    save(lock, *page);
  } else {
    locked_state_->index.evict(*page);
    ++locked_state_->stats.evicted_pages;
  }
  return true;
}

}  // namespace kvferry::detail::store

#include "store/tier/tier_records.hpp"

#include <algorithm>
#include <mutex>
#include <string>

#include "store/tier/record_label.hpp"

namespace kvferry::detail::store {

void count_tier_failure(StoreStats& stats, Tier::Status status) {
  ++(status == Tier::Status::corrupt ? stats.corrupt_parts : stats.disk_errors);
}

bool TierRecords::write(StateLock& lock, const Page& page, Part& part,
                        std::span<const std::byte> data) {
  StoreStats& stats = lock.stats();
  const std::string label = label_of(page, part);
  const std::uint64_t bytes = tier_->footprint(label.size(), data.size());
  // The disk may fill up before the capacity is reached. New pages must still displace old ones, so
  // the second attempt takes the bytes now in use as the limit.
  std::uint64_t limit = capacity_;
  for (int attempt = 0; attempt < 2 && bytes <= limit && shrink_to(lock, limit - bytes, &page);
       ++attempt) {
    stats.disk_bytes_in_use += bytes;
    const Tier::Record written = erase_dropped_and_write(lock, label, data, attempt > 0);
    if (written.status == Tier::Status::ok) {
      part.record_id = written.id;
      part.record_bytes = bytes;
      stats.demoted_bytes += data.size();
      return true;
    }
    stats.disk_bytes_in_use -= bytes;
    count_tier_failure(stats, written.status);
    limit = written.status == Tier::Status::full ? stats.disk_bytes_in_use : 0;
  }
  return false;
}

/// With `exclusive`, no other write runs meanwhile, so none can take the room that erasing frees.
Tier::Record TierRecords::erase_dropped_and_write(StateLock& lock, std::string_view label,
                                                  std::span<const std::byte> data, bool exclusive) {
  const std::vector<std::uint64_t> ids = std::exchange(dropped_, {});
  const UnlockScope unlocked(lock);
  const auto unique =
      exclusive ? std::unique_lock(write_mutex_) : std::unique_lock<std::shared_mutex>();
  const auto shared =
      exclusive ? std::shared_lock<std::shared_mutex>() : std::shared_lock(write_mutex_);
  for (const std::uint64_t id : ids) tier_->erase(id);
  return tier_->write(label, data);
}

void TierRecords::drop(StateLock& lock, Part& part) {
  if (part.record_id == 0) return;
  dropped_.push_back(std::exchange(part.record_id, 0));
  lock.stats().disk_bytes_in_use -= part.record_bytes;
}

bool TierRecords::shrink_to(StateLock& lock, std::uint64_t bytes, const Page* newest) {
  PageIndex& index = lock.index();
  Page* next = index.tier_lru.oldest();
  while (lock.stats().disk_bytes_in_use > bytes) {
    if (next == nullptr || next == newest) return false;
    Page& page = *std::exchange(next, next->tier_lru_hook.newer);
    if (page.io_count > 0) continue;
    for (Part& part : page.parts) drop(lock, part);
    index.tier_lru.remove(page);
    index.save_queue.remove(page);
    page.save_before_evict = false;
    index.refresh_page(page);
  }
  return true;
}

void TierRecords::erase_dropped(StateLock& lock) {
  if (dropped_.empty()) return;
  const std::vector<std::uint64_t> ids = std::exchange(dropped_, {});
  const UnlockScope unlocked(lock);
  for (const std::uint64_t id : ids) tier_->erase(id);
}

void TierRecords::erase_purged(StateLock& lock, std::span<Page* const> pages) {
  // Wait for I/O first: a save that is in progress would add a record afterwards.
  lock.wait_until([&] {
    return std::ranges::none_of(pages, [](const Page* page) { return page->io_count > 0; });
  });
  for (Page* page : pages) {
    for (Part& part : page->parts) drop(lock, part);
    lock.index().refresh_page(*page);
  }
  erase_dropped(lock);
}

}  // namespace kvferry::detail::store

#include "store/tier/recovery.hpp"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "store/tier/record_label.hpp"

namespace kvferry::detail::store {
namespace {

struct RecoveredPages {
  std::vector<Page*> pages;
  /// By a page's hash, the id of its latest record. Ids grow with time.
  std::unordered_map<std::uint64_t, std::uint64_t> latest_record;
};

RecoveredPages scan_records(StateLock& lock, TierRecords& records) {
  using enum Tier::Status;
  RecoveredPages found;
  records.tier().scan([&](const Tier::Record& record) {
    Page* page = record.status == ok ? index_record(lock.index(), record) : nullptr;
    if (page == nullptr) {
      const Tier::Status status = record.status == ok ? corrupt : record.status;
      count_tier_failure(lock.stats(), status);
      if (status == corrupt) records.drop_orphan(lock, record.id);
      return;
    }
    Part& part = page->parts.back();
    part.record_bytes = records.tier().footprint(record.label.size(), record.data_bytes);
    lock.stats().disk_bytes_in_use += part.record_bytes;
    if (page->parts.size() == 1) found.pages.push_back(page);
    std::uint64_t& latest = found.latest_record[page->hash];
    latest = std::max(latest, record.id);
  });
  return found;
}

/// Sorts from least to most recently used, as far as the records' ids tell. A page counts as used
/// whenever a later page of its prefix was written, so that prefixes lose their last pages first.
void sort_by_last_use(RecoveredPages& found) {
  auto& latest = found.latest_record;
  std::ranges::sort(found.pages, std::greater{}, &Page::position);
  for (const Page* page : found.pages) {
    const std::uint64_t id = latest[page->hash];
    latest[page->parent_hash] = std::max(latest[page->parent_hash], id);
  }
  std::ranges::sort(found.pages, {}, [&](const Page* page) {
    return std::pair(latest[page->hash], ~page->position);
  });
}

}  // namespace

void recover_index(StateLock& lock, TierRecords& records) {
  RecoveredPages found = scan_records(lock, records);
  for (const Page* page : found.pages) {
    std::uint64_t bytes = 0;
    for (const Part& part : page->parts) bytes += part.record_bytes;
    require(bytes <= records.capacity(), "disk_bytes is ", records.capacity(),
            ", but one page in the folder takes ", bytes, " B");
  }
  sort_by_last_use(found);
  for (Page* page : found.pages) lock.index().tier_lru.add(*page);
  records.shrink_to(lock, records.capacity(), nullptr);
  records.erase_dropped(lock);
}

}  // namespace kvferry::detail::store

// The part of Tiering that learns what earlier runs left.
#include <algorithm>
#include <unordered_map>
#include <utility>

#include "store/tier/record_label.hpp"
#include "store/tier/tiering.hpp"

namespace kvferry::detail::store {

using Status = Tier::Status;

void Tiering::recover() {
  Lock lock(locked_state_->mutex);
  PageIndex& index = locked_state_->index;
  PageChain pages;
  std::unordered_map<std::uint64_t, std::uint64_t> latest;  // By a page's hash, a record's id.
  tier_->scan([&](const Tier::Record& record) {
    Page* page = record.status == Status::ok ? index_record(index, record) : nullptr;
    if (page == nullptr) {
      const Status status = record.status == Status::ok ? Status::corrupt : record.status;
      count_failure(status);
      if (status == Status::corrupt) forgotten_.push_back(record.id);
      return;
    }
    page->parts.back().record_bytes = tier_->footprint(record.label.size(), record.data_bytes);
    locked_state_->stats.disk_bytes_in_use += page->parts.back().record_bytes;
    if (page->parts.size() == 1) pages.push_back(page);
    latest[page->hash] = std::max(latest[page->hash], record.id);
  });
  for (const Page* page : pages) {
    std::uint64_t bytes = 0;
    for (const Part& part : page->parts) bytes += part.record_bytes;
    require(bytes <= capacity_, "disk_bytes is ", capacity_, ", but one page in the folder takes ",
            bytes, " B");
  }
  // A page counts as written when the last that continues it was, and then goes after that one.
  std::ranges::sort(pages, std::greater{}, &Page::position);
  for (const Page* page : pages) {
    const std::uint64_t own = latest[page->hash];
    latest[page->parent_hash] = std::max(latest[page->parent_hash], own);
  }
  std::ranges::sort(
      pages, {}, [&](const Page* page) { return std::pair(latest[page->hash], ~page->position); });
  for (Page* page : pages) index.tier_lru.add(*page);
  shrink_to(capacity_, nullptr);
  erase_forgotten(lock);
}

}  // namespace kvferry::detail::store

// Takes pages from a queue, for one write to a tier.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <vector>

#include "store/index/page_index.hpp"
#include "store/tier/part_form.hpp"
#include "store/tier/tier.hpp"

namespace kvferry::detail::store {

/// A part that is to be written to a tier.
struct OutgoingPart {
  Page* page = nullptr;
  Part* part = nullptr;
  std::uint32_t slot = 0;
  PartForm form;  ///< A copy, since a put may add rows meanwhile.
  TierStatus status = TierStatus::not_tried;
};

/// Pages that have I/O until `end`, and those of their parts that the tier should get.
class PageBatch {
 public:
  /// Takes the oldest pages of `queue`. Their memory cannot be evicted while the tier hangs, so a
  /// batch is only a small share of the pool.
  template <typename Queue, typename IsWanted>
  PageBatch(Queue& queue, std::uint64_t pool_bytes, const IsWanted& is_wanted)
      : queued_at_(queue.waiting_since()) {
    constexpr std::size_t kMaxPages = 64;
    const std::uint64_t max_bytes = std::min<std::uint64_t>(pool_bytes / 16, 64U << 20U);
    for (std::uint64_t bytes = 0; bytes <= max_bytes && pages.size() < kMaxPages;) {
      Page* page = queue.oldest();
      if (page == nullptr) return;
      queue.remove(*page);
      PageIndex::begin_io(*page);
      pages.push_back(page);
      for (Part& part : page->parts.all()) {
        if (!part.slot) continue;
        bytes += part.shape->bytes;
        if (part.writers == 0 && is_wanted(part))
          parts.push_back(
              {.page = page, .part = &part, .slot = *part.slot, .form = PartForm::of(part)});
      }
    }
  }

  /// When the first page had joined the queue.
  [[nodiscard]] Time queued_at() const { return queued_at_; }

  /// Returns the pages that have a `not_tried` part to the head of `queue`, and ends the I/O of
  /// all.
  template <typename Queue>
  void end(PageIndex& index, Queue& queue) {
    for (const OutgoingPart& part : std::views::reverse(parts)) {
      if (part.status == TierStatus::not_tried && !part.page->purged)
        queue.push_again(*part.page, queued_at_);
    }
    for (Page* page : pages) index.end_io(*page);
  }

  std::vector<Page*> pages;
  std::vector<OutgoingPart> parts;

 private:
  Time queued_at_;
};

}  // namespace kvferry::detail::store

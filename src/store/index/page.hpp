// A page, its parts, and the lists that order pages.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "runtime/clock.hpp"
#include "store/index/interner.hpp"
#include "store/schema/row_mask.hpp"

namespace kvferry::detail::store {

/// One plane's cells of one page, as one rank put them. A part has room for all rows of the page,
/// so that context-parallel ranks, or the chunks of a prefill, can fill one part together.
struct Part {
  const PartShape* shape = nullptr;
  std::optional<std::uint32_t> slot{};  ///< The first slot, if the part is in the pool.
  std::uint32_t writers = 0;            ///< The number of open writes to the part.
  std::uint64_t record_id = 0;          ///< The part's record in the tier, or 0.
  std::uint64_t record_bytes = 0;       ///< What that record takes of the tier's capacity.
  RowMask filled{};                     ///< Rows whose put has finished.
  RowMask reserved{};                   ///< Rows that are filled or being written.
  Time reserved_at{};                   ///< When `writers` last rose from 0.
};

struct Page;

/// A page's place in one PageList.
struct PageListHook {
  Page* older = nullptr;
  Page* newer = nullptr;
  bool linked = false;
};

/// The index's entry for `page_tokens` tokens of one request, with all parts that were put.
///
/// `PageIndex::refresh_page` derives the signature and the three counts of parts. The members up
/// to `tier_lru_hook` come first because a lookup reads only those, and prefetches them.
struct Page {
  std::string key;
  const InternedModel* model = nullptr;
  /// The sum of the shape tags of the parts that have all rows filled.
  std::uint64_t full_parts_signature = 0;
  std::uint32_t holds = 0;  ///< By leases and grants. A held page is not evicted.
  std::uint32_t tier_only_parts = 0;
  std::uint32_t position = 0;  ///< The page's number within its request.
  /// Used since the last save attempt; try saving again before evicting.
  bool save_before_evict = false;
  bool purged = false;  ///< No key finds the page, and it is erased with its last hold.
  PageListHook pool_lru_hook{};
  PageListHook tier_lru_hook{};
  PageListHook save_queue_hook{};
  std::uint32_t resident_parts = 0;  ///< Parts in the pool.
  std::uint32_t unsaved_parts = 0;   ///< Parts with no record and no writer.
  std::uint32_t io_count = 0;        ///< Above 0 while the tier reads or writes the page's parts.
  std::uint64_t hash = 0;            ///< Of the model, key and position.
  std::uint64_t parent_hash = 0;     ///< The hash of the page before this one.
  std::list<Part> parts{};
};

/// A request's pages by position, with null for each page that the store lacks.
using PageChain = std::vector<Page*>;

/// An intrusive list of pages from oldest to newest, linked through the hook `Member`.
template <PageListHook Page::* Member>
class PageList {
 public:
  [[nodiscard]] Page* oldest() const { return oldest_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  /// Adds the page as the newest. A page that is already in the list keeps its place.
  void add(Page& page) {
    if ((page.*Member).linked) return;
    page.*Member = {.older = newest_, .newer = nullptr, .linked = true};
    (newest_ == nullptr ? oldest_ : (newest_->*Member).newer) = &page;
    newest_ = &page;
    ++size_;
  }

  void remove(Page& page) {
    PageListHook& hook = page.*Member;
    if (!hook.linked) return;
    (hook.older == nullptr ? oldest_ : (hook.older->*Member).newer) = hook.newer;
    (hook.newer == nullptr ? newest_ : (hook.newer->*Member).older) = hook.older;
    hook = {};
    --size_;
  }

 private:
  Page* oldest_ = nullptr;
  Page* newest_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace kvferry::detail::store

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

/// One plane's cells of a page, as one rank put them. It has room for all rows of the page, so that
/// context-parallel ranks, and chunks of a prefill, fill one part between them.
struct Part {
  const PartShape* shape = nullptr;
  std::optional<std::uint32_t> slot{};  ///< Where it is in the pool, if it is there.
  std::uint32_t writers = 0;
  std::uint64_t record_id = 0;  ///< Its id in the tier, or 0.
  std::uint64_t record_bytes = 0;
  RowMask filled{};
  RowMask reserved{};  ///< Filled, or being written.
  Time reserved_at{};
};

struct Page;

struct PageListHook {
  Page* older = nullptr;
  Page* newer = nullptr;
  bool linked = false;
};

/// A lookup reads only the members up to `tier_lru_hook`, so those come first.
struct Page {
  std::string key;
  const InternedModel* model = nullptr;
  std::uint64_t full_parts_signature = 0;  ///< The sum of the tags of its full parts.
  std::uint32_t holds = 0;            ///< By leases, puts and restores. A held page is not evicted.
  std::uint32_t tier_only_parts = 0;  ///< Parts that only the tier has.
  std::uint32_t position = 0;         ///< In its request.
  bool save_before_evict =
      false;            ///< Used since the tier last had its turn, which it gets before eviction.
  bool purged = false;  ///< No key finds it, and it goes with its last hold.
  PageListHook pool_lru_hook{};
  PageListHook tier_lru_hook{};
  PageListHook save_queue_hook{};
  std::uint32_t resident_parts = 0;
  std::uint32_t unsaved_parts = 0;  ///< Parts that the tier could take.
  std::uint32_t io_count = 0;       ///< The tier is reading or writing its parts.
  std::uint64_t hash = 0;
  std::uint64_t parent_hash = 0;  ///< The hash of the page before it.
  std::list<Part> parts{};
};

/// A request's pages by position, with null for one that is not there.
using PageChain = std::vector<Page*>;

template <PageListHook Page::* Member>
class PageList {
 public:
  [[nodiscard]] Page* oldest() const { return oldest_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  /// One that is in the list keeps its place.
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

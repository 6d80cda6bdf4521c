// A page, and the lists that order pages.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "store/index/part.hpp"

namespace kvferry::detail::store {

struct Page;

/// A page's place in one PageList.
struct PageListHook {
  Page* older = nullptr;
  Page* newer = nullptr;
  bool linked = false;
};

/// The index's entry for `page_tokens` tokens of one request, with all parts that were put.
///
/// `PageIndex::refresh_part` derives the signature, the counts of parts and `tiers`. The members up
/// to `disk_lru_hook` come first because a lookup reads only those, and prefetches them.
struct Page {
  std::string key;
  const InternedModel* model = nullptr;
  /// The sum of the shape tags of the parts that have all rows filled.
  std::uint64_t full_parts_signature = 0;
  std::uint32_t holds = 0;         ///< By leases and grants. A held page is not evicted.
  std::uint32_t absent_parts = 0;  ///< Parts that are not in the pool.
  std::uint32_t position = 0;      ///< The page's number within its request.
  bool purged = false;             ///< No key finds the page, and it is erased with its last hold.
  std::uint32_t resident_parts = 0;
  std::uint32_t cluster_only_parts = 0;
  Time offered_at{};  ///< When the page last left the queue for the cluster.
  PageListHook pool_lru_hook{};
  PageListHook disk_lru_hook{};
  PageListHook save_queue_hook{};
  PageListHook share_queue_hook{};
  Time save_queued_at{};
  Time share_queued_at{};
  std::uint32_t readable_parts = 0;
  std::uint32_t saved_parts = 0;
  std::uint32_t unsaved_parts = 0;  ///< Parts in the pool with no record and no writer.
  std::uint32_t io_count = 0;       ///< Above 0 while a tier reads or writes the page's parts.
  PageTiers tiers{};
  std::uint64_t hash = 0;         ///< Of the model, key and position.
  std::uint64_t parent_hash = 0;  ///< The hash of the page before this one.
  PartList parts{};
};

/// A request's pages by position, with null for each page that the store lacks.
using PageChain = std::vector<Page*>;

/// An intrusive list of pages from oldest to newest, linked through the hook `Member`.
template <PageListHook Page::* Member>
class PageList {
 public:
  [[nodiscard]] Page* oldest() const { return oldest_; }
  [[nodiscard]] static bool has(const Page& page) { return (page.*Member).linked; }

  /// Adds the page as the newest. A page that is already in the list keeps its place.
  void add(Page& page) {
    if (!has(page)) link(page, newest_, nullptr);
  }

  void add_as_oldest(Page& page) {
    remove(page);
    link(page, nullptr, oldest_);
  }

  void remove(Page& page) {
    PageListHook& hook = page.*Member;
    if (!hook.linked) return;
    (hook.older == nullptr ? oldest_ : (hook.older->*Member).newer) = hook.newer;
    (hook.newer == nullptr ? newest_ : (hook.newer->*Member).older) = hook.older;
    hook = {};
  }

 private:
  void link(Page& page, Page* older, Page* newer) {
    page.*Member = {.older = older, .newer = newer, .linked = true};
    (older == nullptr ? oldest_ : (older->*Member).newer) = &page;
    (newer == nullptr ? newest_ : (newer->*Member).older) = &page;
  }

  Page* oldest_ = nullptr;
  Page* newest_ = nullptr;
};

/// Pages that wait for a tier. It knows since when, so that a flush waits only for earlier ones.
template <PageListHook Page::* Member, Time Page::* QueuedAt>
class PageQueue : public PageList<Member> {
 public:
  void push(Page& page) {
    if (this->has(page)) return;
    page.*QueuedAt = Clock::now();
    this->add(page);
  }

  /// Returns a page to the head of the queue, which it had joined at `queued_at`.
  void push_again(Page& page, Time queued_at) {
    page.*QueuedAt = queued_at;
    this->add_as_oldest(page);
  }

  /// When the oldest page joined, or `kNever`.
  [[nodiscard]] Time waiting_since() const {
    return this->oldest() == nullptr ? kNever : this->oldest()->*QueuedAt;
  }
};

}  // namespace kvferry::detail::store

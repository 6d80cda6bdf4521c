#include "store/index/page_index.hpp"

#include <ranges>
#include <utility>

#include "store/schema/host_pool.hpp"

namespace kvferry::detail::store {

PageIndex::PageIndex(std::int64_t page_tokens, std::uint64_t pool_bytes, bool tiered)
    : interner(page_tokens),
      tiered_(tiered),
      slot_bytes_(slot_bytes_for(pool_bytes)),
      slots_(pool_bytes / slot_bytes_),
      allocator_(static_cast<std::uint32_t>(slots_)) {}

PageChain PageIndex::add_and_hold(const InternedModel* model, const PageKeys& keys,
                                  std::size_t count) {
  PageChain chain = pages.find(model, keys, count);
  for (std::size_t i = 0; i < count; ++i) {
    if (chain[i] != nullptr) continue;
    chain[i] = &pages.find_or_add(model, keys[i], i);
    chain[i]->parent_hash = i == 0 ? 0 : chain[i - 1]->hash;
  }
  hold(chain);
  return chain;
}

void PageIndex::hold(const PageChain& chain) {
  for (Page* page : chain) {
    if (page == nullptr || page->holds++ > 0) continue;
    pool_lru.remove(*page);
    tier_lru.remove(*page);
  }
}

void PageIndex::drop_holds(const PageChain& chain) {
  for (Page* page : std::views::reverse(chain)) {
    if (page == nullptr || --page->holds > 0) continue;
    if (page->purged) {
      evict(*page);
      continue;
    }
    if (page->resident_parts > 0) pool_lru.add(*page);
    if (tiered_) tier_lru.add(*page);
    page->save_before_evict = tiered_;
    erase_if_empty(*page);
  }
}

std::optional<std::uint32_t> PageIndex::allocate(const PartShape& shape) {
  const std::optional<std::uint32_t> slot = allocator_.allocate(slots_for(shape));
  if (slot) slots_in_use_ += slots_for(shape);
  return slot;
}

void PageIndex::deallocate(const PartShape& shape, std::uint32_t slot) {
  allocator_.deallocate(slot, static_cast<std::uint32_t>(slots_for(shape)));
  slots_in_use_ -= slots_for(shape);
}

void PageIndex::refresh_page(Page& page) {
  page.full_parts_signature = page.resident_parts = page.tier_only_parts = page.unsaved_parts = 0;
  for (auto part = page.parts.begin(); part != page.parts.end();) {
    if (part->slot && part->reserved.empty())
      deallocate(*part->shape, *std::exchange(part->slot, {}));
    if (!part->slot && part->record_id == 0) {
      part = page.parts.erase(part);
      continue;
    }
    ++(part->slot ? page.resident_parts : page.tier_only_parts);
    if (part->filled.full()) page.full_parts_signature += part->shape->tag;
    if (part->record_id == 0 && part->writers == 0 && !page.purged) ++page.unsaved_parts;
    ++part;
  }
  if (page.resident_parts == 0) pool_lru.remove(page);
  if (page.unsaved_parts == 0) save_queue.remove(page);
  erase_if_empty(page);
}

void PageIndex::evict(Page& page) {
  for (Part& part : page.parts) {
    if (part.slot) deallocate(*part.shape, *std::exchange(part.slot, {}));
  }
  refresh_page(page);
}

void PageIndex::erase_if_empty(Page& page) {
  if (!page.parts.empty() || page.holds > 0 || page.io_count > 0) return;
  tier_lru.remove(page);
  pages.erase(page);
}

}  // namespace kvferry::detail::store
